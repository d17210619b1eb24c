import csv
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from lightning_recipes import Interrupted, RecipeError, check, evaluate, load, predict, train
from lightning_recipes.data.images import for_scoring
from lightning_recipes.reid.config import ReidModelConfig
from lightning_recipes.reid.metrics import retrieval_scores
from lightning_recipes.reid.module import ReidModule
from lightning_recipes.reid.networks import build_embedder
from lightning_recipes.schema.spec import InputSpec
from support.reid import plain_backbone, tiny, train_tiny, write_identities, write_image, write_market
from support.runs import CARRY_ON, assert_identical, checkpoint, stop_at, weights

SPEC = InputSpec(size=(64, 32))


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return write_market(tmp_path_factory.mktemp("market"))


@pytest.fixture(scope="module")
def run(market, tmp_path_factory):
    return train_tiny(market, run_dir=tmp_path_factory.mktemp("run"), model__neck=True, trainer__max_epochs=4)


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_predicted_embeddings_give_the_runs_scores(run, market, tmp_path):
    sides, cameras = [], {}
    for side, folder in (("query", "query"), ("gallery", "bounding_box_test")):
        output = predict(run.dir, input=market / folder, output=tmp_path / side)
        names = [row["path"].rpartition("/")[2] for row in rows(output / "paths.csv")]
        sides += [np.load(output / "embeddings.npy"), [int(name[:4]) for name in names]]
        cameras[f"{side}_cameras"] = [int(name[6]) for name in names]
    np.testing.assert_allclose(np.linalg.norm(sides[0], axis=1), 1, rtol=1e-5)
    scores = {f"val/{name}": value for name, value in retrieval_scores(*sides, **cameras).items()}
    assert scores.items() < run.metrics.items()
    assert run.metrics["val/map"] > 0.8


def test_matches_are_the_nearest_and_never_the_query_itself(run, market, tmp_path):
    files = sorted((market / "bounding_box_test").iterdir())
    found = rows(predict(run.dir, input=files[0].parent, gallery=files[0].parent, top_k=2, output=tmp_path / "m.csv"))
    vectors = np.stack([embedding.vector for embedding in load(run.dir).predict(files)])
    nearest = np.argsort(-vectors @ vectors.T)[:, 1:3]
    assert [row["match"] for row in found] == [str(files[at]) for at in nearest.flat]
    assert [row["rank"] for row in found[:3]] == ["1", "2", "1"]
    for overrides in ({}, {"scoring.rerank": True}):
        (matches,) = load(run.dir, overrides).match(np.array(Image.open(files[3])), files, top_k=99)
        assert (len(matches), matches[0].path) == (12, files[3])
    with pytest.raises(RecipeError, match=r"should name a folder.*gallery=DIR"):
        predict(run.dir, input=files[0], output=tmp_path / "embeddings.csv")


def test_flip_averaging_gives_an_image_and_its_mirror_one_embedding(run, market):
    image = Image.open(min((market / "query").iterdir()))
    for flip in (False, True):
        first, second = load(run.dir, {"scoring.flip": flip}).predict([image, ImageOps.mirror(image)])
        assert np.allclose(first.vector, second.vector, atol=1e-5) == flip


def test_inference_needs_no_head(run, tmp_path):
    assert not any("head" in key for key in [*checkpoint(run), *weights(run)])
    shutil.copy(run.dir / "checkpoints/best.ckpt", tmp_path)
    assert evaluate(tmp_path / "best.ckpt").metrics == run.metrics
    assert evaluate(tmp_path / "best.ckpt", {"trainer.limit_val_batches": 1}).metrics["val/count"] == 4


def test_a_resumed_run_equals_an_unbroken_one(market):
    keys = {"optimizer__name": "adamw", "head__sample_rate": 0.2, "data__num_classes": 50, "model__neck": True}
    keys |= {"augment__erasing": 0.5, "augment__affine": 0.1}
    with pytest.raises(Interrupted):
        train("demo_reid", tiny(market, run_dir="broken", **keys) | stop_at(2))
    assert_identical(weights(train(resume="broken", overrides=CARRY_ON)), weights(train_tiny(market, **keys)))


def test_a_resume_notices_an_overwritten_image(tmp_path):
    with pytest.raises(Interrupted):
        train("demo_reid", tiny(write_market(tmp_path / "data"), run_dir="run") | stop_at(1))
    write_image(min(tmp_path.glob("data/bounding_box_train/*")), "someone else")
    with pytest.raises(RecipeError, match="not what this run started with"):
        train(resume="run", overrides=CARRY_ON)


def test_evaluate_keeps_to_the_saved_split_and_scores_other_data_whole(tmp_path, capsys):
    trained = train_tiny(write_identities(tmp_path / "data", 8))
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    assert trained.metrics["val/count"] == 6
    assert evaluate(trained.dir, {"data.root": moved}).metrics == trained.metrics
    other = write_identities(tmp_path / "other", 8, seed=1)
    assert evaluate(trained.dir, {"data.root": other}).metrics["val/count"] == 24
    assert "trained on" not in capsys.readouterr().out
    evaluate(trained.dir, {"data.val_root": moved})
    assert "trained on 18 of the 24 val images" in capsys.readouterr().out
    with pytest.raises(RecipeError, match="has no test set"):
        evaluate(trained.dir, {"data.root": moved}, split="test")


def test_check_lists_every_problem(tmp_path):
    write_market(tmp_path)
    write_image(tmp_path / "query" / "cat.png", 0)
    (tmp_path / "bounding_box_train" / "0001_c1s1_9.png").write_bytes(b"no picture")
    shutil.copy(min(tmp_path.glob("query/0*")), tmp_path / "bounding_box_train" / "0002_c1s1_9.png")
    problems = check("demo_reid", tiny(tmp_path)).problems
    for problem, words in zip(problems, ("cat.png is not named", "Cannot read", "Duplicate"), strict=True):
        assert words in problem


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer__name": "lamb"}, "Lamb has no row-wise form"),
        ({"data__images_per_identity": None}, "needs P×K batches"),
        ({"trainer__accumulate_grad_batches": 4}, "Triplets are mined within a pass"),
        ({"model__neck": True, "trainer__accumulate_grad_batches": 12}, "at least 2 images per device"),
        ({"model__last_stride": 1}, "are for ResNets"),
        ({"monitor": "val/map_reranked"}, "needs scoring.rerank"),
    ],
)
def test_bad_settings_stop_the_run_before_it_starts(keys, message, market, tmp_path):
    with pytest.raises(RecipeError, match=message):
        train_tiny(market, run_dir="run", **keys)
    assert not (tmp_path / "run").exists()


def test_a_replicated_head_takes_any_optimizer_and_the_backbone_its_own_rate(market):
    keys = {"head__sharded": False, "optimizer__name": "lamb", "optimizer__backbone_lr_scale": 0}
    short, long = (weights(train_tiny(market, trainer__max_steps=steps, **keys)) for steps in (2, 3))
    assert_identical(short["network.backbone.0.weight"], long["network.backbone.0.weight"])
    assert not torch.equal(short["network.project.weight"], long["network.project.weight"])


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18d"])
def test_stages_and_last_stride_shape_a_resnet(name):
    network = build_embedder(ReidModelConfig(name=name, stages=3, last_stride=1), SPEC, pretrained=False).eval()
    shapes = []
    network.backbone.layer3.register_forward_hook(lambda layer, inputs, output: shapes.append(output.shape))
    assert network(torch.zeros(2, 3, 64, 32)).shape == (2, 256)
    assert shapes == [(2, 256, 8, 4)]


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18"])
def test_init_from_takes_a_classifiers_weights(name, tmp_path):
    source = timm.create_model("resnet18") if "/" in name else torchvision.models.resnet18()
    torch.save(source.state_dict(), tmp_path / "classifier.pth")
    keys = {"model.name": name, "model.stages": 2, "init_from": tmp_path / "classifier.pth"}
    backbone = load(recipe="reid_small", overrides=keys | {"model.pretrained": False}).network.backbone
    assert_identical(backbone.layer2.state_dict(), source.layer2.state_dict())
    with pytest.raises(RecipeError, match="it would be random"):
        load(recipe="demo_reid", overrides=keys)


@pytest.mark.parametrize("rate", [1, 0.1])
def test_a_step_never_waits_for_the_device(rate):
    head, loss = {"name": "arcface", "sample_rate": rate}, {"label_smoothing": 0.1, "triplet_weight": 1}
    module = ReidModule(plain_backbone(), 500, spec=SPEC, head=head, loss=loss)
    module.setup("fit")
    module.to("meta")
    optimizer = torch.optim.SGD(module.parameters(), momentum=0.9)
    module.head.prepare_optimizer(optimizer)
    module.losses((SPEC.example(4).to("meta"), torch.zeros(4, dtype=torch.int32, device="meta")))["loss"].backward()
    module.configure_gradient_clipping(optimizer, 1.0)
    optimizer.step()
    assert optimizer.state[module.head.weight]["momentum_buffer"].shape == (500, 8)


def test_a_network_gets_the_means_that_it_wants(tmp_path):
    write_market(tmp_path / "people")
    model = load(train_tiny(tmp_path / "people", data__mean=[0.5, 0.5, 0.5], data__std=[0.5, 0.25, 0.5]))
    assert model.normalize(torch.ones(1, 3, 1, 1)).flatten().tolist() == [1, 2, 1]


def test_euclidean_scores_are_those_of_the_unnormalised_embeddings(run, market, tmp_path):
    model, sides = load(run.dir), []
    for folder in ("query", "bounding_box_test"):
        files = sorted((market / folder).iterdir())
        pixels = torch.stack([for_scoring(Image.open(file), model.spec) for file in files])
        labels = np.array([(int(file.name[:4]), int(file.name[6])) for file in files])
        sides.append((model.network(model.normalize(pixels)).detach().numpy(), labels))
    (queries, asking), (gallery, known) = sides
    precisions, nearest = [], []
    for distances, (identity, camera) in zip(cdist(queries, gallery), asking, strict=True):
        kept = (known != (identity, camera)).any(1)
        precisions.append(average_precision_score(known[kept, 0] == identity, -distances[kept]))
        nearest.append(distances[kept].min())
    scores = evaluate(run.dir, {"scoring.distance": "euclidean"}, predictions="rows.csv").metrics
    assert scores["val/map"] == pytest.approx(np.mean(precisions))
    assert scores["val/eer"] == pytest.approx(run.metrics["val/eer"], abs=1e-6)
    assert [-float(row["score"]) for row in rows(tmp_path / "rows.csv")] == pytest.approx(nearest, abs=1e-4)
    longer = [[1.0, 0]], [0], [[1, 0.5], [9, 0]], [0, 1]
    assert [retrieval_scores(*longer, distance=each)["rank1"] for each in ("cosine", "euclidean")] == [0, 1]
