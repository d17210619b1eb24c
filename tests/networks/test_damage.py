"""Each of our formats, damaged at random places, gives the original or a clear refusal."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_recipes import RecipeError, export, load, pack, train
from lightning_recipes.data.formats import databases
from lightning_recipes.data.formats.databases import read_database
from lightning_recipes.int8.storage import read_protected
from lightning_recipes.networks.checkpoints import read_checkpoint
from lightning_recipes.networks.weights import read_weights
from lightning_recipes.reid.head.sharded import ShardedHead
from support import released
from support.damage import damaged, flip_a_weight
from support.runs import REPOSITORY, checkpoint
from support.tasks import CASES

FIXTURES = REPOSITORY / "tests/fixtures"


def plain(tensors):
    return {key: (tensor.dtype, tensor.shape, tensor.tolist()) for key, tensor in tensors.items()}


def checkpoint_content(path):
    found = read_checkpoint(path)
    return plain(found.weights), found.description


def protected_content(path):
    """What its code cannot correct is announced, and the rest of the file is still used."""
    found = read_protected(path)
    if warnings := [note for note in found.notes if note.startswith("Warning")]:
        raise RecipeError(warnings[0])
    return plain(found.weights), found.description


def head_content(path):
    head = ShardedHead(8, 20, seed=1)
    optimizer = torch.optim.SGD(head.parameters(), 0.1, 0.9)
    head.load(path.parent, optimizer)
    return plain({"weight": head.weight, **optimizer.state[head.weight]})


def pack_content(path):
    found = read_database(path.parent, pytest.fail)
    images = [(found.images.name(at), found.images.source(at)) for at in range(len(found.images))]
    return images, found.classes, found.labels.tolist(), found.cameras, found.numbered


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    root = released.write_data(folder / "data")
    run = CASES[0].train(root, run_dir=folder / "run")
    head = ShardedHead(8, 20)
    optimizer = torch.optim.SGD(head.parameters(), 0.1, 0.9)
    head(torch.randn(4, 8), torch.arange(4))[0].backward()
    optimizer.step()
    head.save(folder / "head", optimizer)
    packed = pack(root, folder / "pack", {"workers": 0}) / "val"
    exported = export(run, output=folder / "export/weights.safetensors")
    return {
        "checkpoint": (run.dir / "checkpoints/last.ckpt", checkpoint_content),
        "released checkpoint": (FIXTURES / "release_0_1/classification/checkpoints/last.ckpt", checkpoint_content),
        "shard": (next((folder / "head").iterdir()), head_content),
        "records": (packed / "data.mdb", pack_content),
        "manifest": (packed / "pack.json", pack_content),
        "protected": (FIXTURES / "protected_v1.int8", protected_content),
        "export": (exported, lambda path: plain(read_weights(path).tensors)),
    }


@pytest.mark.parametrize(
    "kind", ["checkpoint", "released checkpoint", "shard", "records", "manifest", "protected", "export"]
)
def test_damage_gives_the_original_or_a_refusal(kind, files):
    source, read = files[kind]
    original, content, generator, refusals = read(source), source.read_bytes(), np.random.default_rng(0), 0
    for trial in range(120):
        path = Path(f"copy{trial}", source.name)
        path.parent.mkdir()
        for neighbour in source.parent.iterdir() if read is pack_content else ():
            shutil.copy(neighbour, path.parent)
        path.write_bytes(damaged(content, generator))
        try:
            assert read(path) == original, trial
        except RecipeError as error:
            refusals += str(path.parent) in str(error) or pytest.fail(str(error))
    assert refusals > 40


def test_every_way_to_open_a_checkpoint_checks_it(files, tmp_path):
    path = Path(shutil.copy(files["checkpoint"][0], "flipped.ckpt"))
    flip_a_weight(path)
    for opening in (load, read_weights, CASES[0].kind.load_from_checkpoint):
        with pytest.raises(RecipeError, match=r"flipped\.ckpt is damaged: it fails its checksum"):
            opening(path)


def test_a_large_pack_is_read_through_once_and_each_record_is_still_checked(files, monkeypatch):
    folder = shutil.copytree(files["records"][0].parent, Path("val"))
    monkeypatch.setattr(databases, "_VERIFIED_ONCE_BYTES", 0)
    monkeypatch.setattr(databases, "file_stamp", lambda _: "the same")  # As when a disk rots.
    image = pack_content(folder / "data.mdb")[0][4][1]
    content = bytearray((folder / "data.mdb").read_bytes())
    content[content.index(image) + 100] ^= 1
    (folder / "data.mdb").write_bytes(content)
    with pytest.raises(RecipeError, match=r"record 0000000004 .* fails its checksum"):
        pack_content(folder / "data.mdb")


@pytest.mark.parametrize(
    ("fixture", "change", "words"),
    [
        ("run_v1", {"model": {"name": "convnet", "args": {"widths": [100_000, 100_000]}}}, r"270,0\d\d,\d+,\d+ values"),
        ("run_v1", {"model": {"name": "convnet", "args": {"widths": [1] * 50_000}}}, r"more than 4,\d+ tensors"),
        ("run_v1", {"model": {"name": "vgg16"}}, r"134,\d+,\d+ values"),
        ("sr_run_v1", {"model": {"name": "edsr", "args": {"blocks": 10**9}}}, r"more than 4,\d+ tensors"),
        ("run_v1", {"data": {"image_size": 60_000}}, "the limit is 4,096"),
        ("run_v1", {"data": {"crop_ratio": 1e-4}}, "the limit is 4,096"),
    ],
)
def test_a_small_checkpoint_cannot_ask_for_a_giant_network(fixture, change, words):
    content = checkpoint(FIXTURES / fixture)
    content["lightning_recipes"]["config"] |= change
    torch.save(content, "small.ckpt")
    with pytest.raises(RecipeError, match=words):
        load("small.ckpt")


def test_a_network_that_is_cut_from_a_larger_one_still_opens(monkeypatch):
    monkeypatch.setattr("lightning_recipes.networks.weights.SPARE_VALUES", 0)
    keys = {"model.name": "resnet18", "model.pretrained": False, "model.stages": 1, "trainer.max_steps": 1}
    keys |= {"data.root": released.write_data(Path("data")), "data.batch_size": 6, "data.images_per_identity": 2}
    run = train("demo_reid", keys | {"data.image_size": 8, "trainer.accelerator": "cpu", "schedule.warmup": 0})
    assert load(run).predict(np.zeros((8, 8), np.uint8))[0].vector.ndim == 1
