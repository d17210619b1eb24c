import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from lightning_recipes import Interrupted, RecipeError, evaluate, export, load, load_recipe, pack, train
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule, Teacher
from lightning_recipes.cli import main
from lightning_recipes.exporting import writing
from lightning_recipes.int8.layers import rounds_activations
from lightning_recipes.schema.spec import InputSpec
from support.classification import plain_network, train_tiny, write_classes
from support.databases import photo
from support.runs import CARRY_ON, assert_identical, checkpoint, on_ranks, stop_at, weights
from support.shards import write_wds
from support.tasks import own_trainer

COLOURS = ("blue", "green", "red")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its data has no splits, so it holds its own out."""
    root = tmp_path_factory.mktemp("teacher")
    write_classes(root / "data", dict.fromkeys(COLOURS, 16))
    write_classes(root / "pile", dict.fromkeys(COLOURS, 8), seed=2)
    keys = {"data__split_seed": 5, "data__val_fraction": 0.25, "data__test_fraction": 0.125, "data__image_size": 16}
    return train_tiny(root / "data", "noisy_network", run_dir=root / "run", trainer__max_epochs=12, **keys).dir


def student(teacher, **more):
    keys = {"teacher.checkpoint": teacher, "data.unlabelled_root": teacher.parent / "pile", "data.workers": 0}
    keys |= {"model._target_": "support.classification.noisy_network", "data.image_size": 12, "data.batch_size": 12}
    keys |= {"trainer.max_epochs": 2, "trainer.precision": 32, "trainer.accelerator": "cpu", "augment.policy": None}
    return keys | {key.replace("__", "."): value for key, value in more.items()}


def facts(run):
    return checkpoint(run, "best")["lightning_recipes"]["facts"]


@pytest.mark.parametrize("tags", [False, True])
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("own_loss", [False, True])
def test_an_unlabelled_image_gets_the_teachers_term_alone(tags, cache, own_loss, teacher, colours):
    spec, wise = InputSpec(size=(12, 12)), plain_network(3)
    keys = {"unlabelled_root": teacher.parent / "pile", "batch_size": 24, "workers": 0, "multi_label": tags}
    data = ClassificationDataModule(colours, spec=spec, augment={"shift": 0, "flip": 0}, **keys)
    plain = functional.binary_cross_entropy_with_logits if tags else functional.cross_entropy
    module = ClassificationModule(
        plain_network(3),
        spec=spec,
        multi_label=tags,
        loss=plain if own_loss else None,
        teacher=Teacher(wise, spec, temperature=2, hard_weight=0.3, cache=cache),
    )
    own_trainer(max_steps=1, limit_val_batches=0).fit(module, data)
    batch = next(iter(data.train_dataloader()))
    known, inputs = batch["index"] < 48, module.normalize(batch["image"])
    assert 0 < known.sum() < 24
    z, u = module.network(inputs).double(), wise(inputs).double()
    if tags:
        labels, p, q = batch["label"].double(), (u / 2).sigmoid(), (z / 2).sigmoid()
        hard = -(labels * z.sigmoid().log() + (1 - labels) * (-z).sigmoid().log()).mean(1)
        soft = (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).mean(1)
    else:
        p, q = (u / 2).softmax(1), (z / 2).softmax(1)
        hard, soft = -z.log_softmax(1)[range(24), batch["label"].clamp(min=0)], (p * (p / q).log()).sum(1)
    expected = (0.3 * hard * known + 0.7 * 4 * soft).mean()
    assert module.losses(batch)["loss"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_student_takes_the_teachers_data_and_split_and_pays_for_it_once(teacher, tmp_path, reports, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "cache"))
    first = train("distill", student(teacher), trust=True)
    again = train("distill", student(teacher, report=False))
    assert facts(first.dir)["split"]["held_names"] == facts(teacher)["split"]["held_names"]
    assert "Teacher  54 computed, 0 from" in (first.dir / "train.log").read_text()
    assert "Teacher  0 computed, 54 from" in (again.dir / "train.log").read_text()
    assert_identical(weights(again.dir), weights(first.dir))
    score = evaluate(teacher).metrics
    assert facts(first.dir)["teacher"]["scores"]["loss"] == pytest.approx(score["val/loss"], abs=1e-5)
    page = (first.dir / "report.html").read_text()
    assert f"<td>Teacher</td><td>{score['val/top1']:.4f}</td>" in page
    assert f"<td>Student</td><td>{first.metrics['val/top1']:.4f}</td>" in page
    assert "no label" in page


def test_the_split_outlives_a_move_and_a_leak_is_named(tmp_path, capsys):
    write_classes(tmp_path / "data", dict.fromkeys(COLOURS, 8))
    taught = train_tiny(tmp_path / "data", data__split_seed=5, data__val_fraction=0.5, trainer__max_epochs=1).dir
    shutil.move("data", "moved")
    keys = student(taught, data__root="moved", data__unlabelled_root=None, trainer__max_epochs=1)
    assert facts(train("distill", keys).dir)["split"]["held_names"] == facts(taught)["split"]["held_names"]
    assert "The teacher trained on" not in capsys.readouterr().out
    train("distill", keys | {"data.val_root": "moved"})
    assert "The teacher trained on 12 of the 24 val images" in capsys.readouterr().out


def test_the_pile_counts_as_trained_on_and_stays_out_of_an_export(teacher, capsys):
    run = train("distill", student(teacher, trainer__max_epochs=1)).dir
    evaluate(run, {"data.val_root": teacher.parent / "pile"})
    assert "The run trained on 24 of the 24" in capsys.readouterr().out
    assert b"unlabelled_root" not in export(run, {"data.root": None}, output="model.onnx").read_bytes()


def test_the_pile_alone_teaches_a_class_that_has_no_label(teacher, tmp_path, colours):
    write_classes(tmp_path / "two", {"blue": 6, "green": 6})
    run = train(
        "distill", student(teacher, data__root=tmp_path / "two", trainer__max_epochs=8, checkpointing__best="last")
    )
    assert load(run.dir).classes == list(COLOURS)
    assert evaluate(run.dir, {"data.root": colours}).details["val"]["per_class"]["red"]["recall"] > 0.8


def test_held_out_images_and_their_copies_stay_out_of_the_pile(tmp_path, capsys):
    def write(name, seed, size=(96, 64)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(tmp_path / name)

    for seed in range(12):
        write(f"data/{('train', 'val', 'test')[seed // 4]}/{'ab'[seed % 2]}/{seed}.png", seed)
    for seed in range(20, 25):
        write(f"pile/new{seed}.png", seed)
    write("pile/of_val.jpg", 5, (48, 32))
    write("pile/deep/of_test.webp", 9)
    shutil.copy("data/val/a/4.png", "pile/same.png")
    shutil.copy("data/train/a/0.png", "pile/known.png")
    files = ClassificationDataModule("data", unlabelled_root="pile", splits=["train"]).train_set.files
    assert list(files.names())[4:] == [f"new{seed}.png" for seed in range(20, 25)]
    assert "3 are left out as held-out images or their copies, and 1 as labelled" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["tar", "pack"])
def test_the_pile_may_be_shards(kind, teacher, colours, tmp_path):
    if kind == "tar":
        files = enumerate(sorted(teacher.parent.glob("pile/*/*")))
        write_wds(tmp_path / "pile" / "%03d.tar", [{"__key__": str(n), "png": file.read_bytes()} for n, file in files])
    else:
        pack(teacher.parent / "pile", "pile")
    samples = ClassificationDataModule(colours, unlabelled_root="pile", image_size=12).train_set
    assert (samples.labelled, len(samples), samples.sample(71, 0)["image"].shape) == (48, 72, (3, 12, 12))


def test_balancing_leaves_the_pile_its_share(teacher, tmp_path):
    write_classes(tmp_path / "data" / "train", {"a": 10, "b": 2})
    data = ClassificationDataModule("data", unlabelled_root=teacher.parent / "pile", balance=1, splits=["train"])
    order = data.epoch_order(np.random.default_rng(0))
    assert np.unique(data.train_set.targets[order], return_counts=True)[1].tolist() == [24, 6, 6]


def test_what_cannot_work_is_named(teacher, tmp_path):
    Image.fromarray(photo(0, 20, 20)).save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:90])
    (tmp_path / "empty").mkdir()
    for keys, words in (
        ({"data__unlabelled_root": tmp_path}, "cut.png(?s:.*)data.skip_unreadable=true"),
        ({"data__unlabelled_root": "nowhere"}, "does not exist"),
        ({"data__unlabelled_root": "empty"}, "holds no images"),
    ):
        with pytest.raises(RecipeError, match=words):
            train("distill", student(teacher, **keys))
    with pytest.raises(RecipeError, match=r"teacher\.checkpoint=RUN"):
        train("distill")
    with pytest.raises(RecipeError, match="needs a teacher"):
        train_tiny(teacher.parent / "data", data__unlabelled_root=teacher.parent / "pile")


def test_a_run_resumes_bit_for_bit_and_its_result_needs_no_pile(teacher):
    keys = student(teacher, data__unlabelled_root=shutil.copytree(teacher.parent / "pile", "pile"), augment__mixup=0.5)
    whole = train("distill", keys)
    with pytest.raises(Interrupted):
        train("distill", keys | stop_at(3) | {"run_dir": "cut"})
    shutil.move("pile", "moved")
    resumed = train(resume="cut", overrides=CARRY_ON | {"data.unlabelled_root": "moved"})
    assert_identical(weights(resumed.dir), weights(whole.dir))
    assert evaluate(whole.dir).metrics["val/top1"] == whole.metrics["val/top1"]
    assert load_recipe("imagenet_qat", {"init_from": whole.dir}).data.unlabelled_root is None


@pytest.mark.slow
def test_two_ranks_share_the_teachers_pass(teacher):
    keys = student(teacher, **{"model._target_": "support.classification.plain_network"})
    alone = train("distill", keys)
    together = on_ranks(2, train, "distill", keys | {"trainer.devices": 2, "run_dir": "two"})
    torch.testing.assert_close(weights(together.dir), weights(alone.dir), rtol=1e-2, atol=1e-2)


def test_the_command_that_a_costly_int8_export_gives_works(teacher, capsys, monkeypatch):
    run = train("distill", student(teacher, run_dir="my student"))
    monkeypatch.setattr(writing, "_NOTABLE_SHARE", -1)
    export(run.dir, output="model.onnx", precision="int8")
    words = shlex.split(capsys.readouterr().out.rpartition("lightning-recipes ")[2])
    assert not main(
        [*words, "run_dir=trained", "data.batch_size=12", "data.workers=0", "trainer.max_epochs=1", "optimizer.lr=9"]
    )
    log = (run.dir.with_name("trained") / "train.log").read_text()
    assert "24 of those for training have no label" in log
    assert "54 from the cache" in log
    assert rounds_activations(load("trained").network)
    assert load_recipe(None, {"resume": "trained"}).teacher.temperature == 2
