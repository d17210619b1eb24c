import shutil

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from lightning_recipes import Interrupted, RecipeError, check, pack, predict
from lightning_recipes.reid.config import AugmentConfig
from lightning_recipes.reid.data import IdentityBatches, ReidDataModule, for_training
from lightning_recipes.reid.retrieval import has_match
from lightning_recipes.schema.spec import InputSpec
from support.reid import tiny, train_tiny, write_identities, write_image, write_market
from support.runs import stop_at

MARKET = "42 train images of 7 identities; 6 val queries in a gallery of 12"


def scored(data, split="val"):
    return data.scored_sets[split][0]


def test_market_as_it_ships(tmp_path):
    root = write_market(tmp_path / "Market-1501-v15.09.15")
    for name in ("-1_c1s1_000401_03.jpg", "0000_c1s1_000151_01.jpg", "0000_c2s1_000151_01.jpg.jpg"):
        write_image(root / "bounding_box_test" / name, 0)
    write_image(root / "gt_bbox" / "0001_c1s1_001051_00.jpg", 1)
    (root / "query" / "Thumbs.db").write_bytes(b"\0")
    data = ReidDataModule(tmp_path)
    assert data.summary() == MARKET.replace("of 12", "of 14")
    gallery = scored(data).gallery
    assert len(set(gallery.identities)) == 3 + 2
    assert gallery.cameras.tolist() == [1, 2] + [1, 2, 3, 3] * 3


def test_veri_has_its_queries_in_the_gallery_and_they_never_match_themselves(tmp_path):
    for part, name in [("train", "0001_c001"), ("train", "0003_c001"), ("test", "0002_c002"), ("test", "0002_c013")]:
        write_image(tmp_path / f"image_{part}" / f"{name}_00030600_0.jpg", name)
    write_image(tmp_path / "image_test/0005_c001_00030600_0.jpg", 5)
    (tmp_path / "image_query").mkdir()
    shutil.copy(tmp_path / "image_test/0002_c013_00030600_0.jpg", tmp_path / "image_query")
    assert scored(ReidDataModule(tmp_path)).gallery.cameras.tolist() == [2, 13, 1]
    samples = scored(ReidDataModule(tmp_path, cameras=False))
    assert (samples.gallery.cameras == samples.queries.cameras).tolist() == [False, True, False]


@pytest.mark.parametrize("folders", [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_lists(folders, tmp_path):
    lists = {"train": [(0, 1), (1, 1)], "val": [(0, 2)], "query": [(0, 5)], "gallery": [(0, 14), (1, 5)]}
    for part, images in lists.items():
        names = [f"{who:04d}/{who:04d}_000_{camera:02d}_0303morning_0015_0.jpg" for who, camera in images]
        for name in names:
            write_image(tmp_path / folders[part in ("query", "gallery")] / name, name)
        (tmp_path / f"list_{part}.txt").write_text("".join(f"{name} {int(name[:4])}\n" for name in names))
    data = ReidDataModule(tmp_path)
    assert data.train_set.labels.tolist() == [0, 1, 0]
    assert scored(data).gallery.cameras.tolist() == [14, 5]


def test_folders_of_identities_take_cameras_from_market_names(tmp_path):
    write_market(tmp_path, names=("Training", "Query", "Gallery"))
    assert ReidDataModule(tmp_path).summary() == MARKET
    for path in list(tmp_path.glob("*/*.png")):
        (path.parent / path.name[:4]).mkdir(exist_ok=True)
        path.rename(path.parent / path.name[:4] / path.name)
    assert ReidDataModule(tmp_path).summary() == MARKET


def test_a_wrapping_folder_is_no_identity_and_one_identity_is_no_gallery(tmp_path):
    write_identities(tmp_path / "download" / "lfw", 3)
    assert len(set(scored(ReidDataModule(tmp_path, splits=["val"])).gallery.identities)) == 3
    write_identities(tmp_path / "valid", 1)
    with pytest.raises(RecipeError, match="has one identity"):
        ReidDataModule(tmp_path, splits=["val"])


def test_a_csv_with_splits_and_named_cameras(tmp_path):
    write_market(tmp_path, names=("a", "b", "c"))
    splits = {"a": "train", "b": "Query", "c": "gallery"}
    rows = [
        f"{p.parent.name}\\{p.name};{p.name[:4]};door {p.name[6]};{splits[p.parent.name]}" for p in tmp_path.glob("*/*")
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["File;Person ID;Cam;Split", *rows]), encoding="utf-16")
    for root in (tmp_path, tmp_path / "labels.csv"):
        data = ReidDataModule(root)
        assert data.summary() == MARKET
        assert len({*scored(data).queries.cameras, *scored(data).gallery.cameras}) == 3


def test_every_bad_row_of_a_csv_is_reported(tmp_path):
    for person, shot in np.ndindex(5, 3):  # With one pattern of noise, they would be tinted copies.
        write_image(tmp_path / f"person {person}" / f"{shot}.png", person, seed=person)
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}" for path in sorted(tmp_path.glob("*/*"))]
    (tmp_path / "x.csv").write_text("\n".join(["path,identity", *rows, "gone.png,a", "person 0/0.png,b", "1.png,c"]))
    problems = check("demo_reid", {"data.root": tmp_path, "data.batch_size": 8}).problems
    for problem, words in zip(
        problems, ("18: person 0/0.png is in b here", "19: 1.png fits", "17: there is no image"), strict=True
    ):
        assert f"line {words}" in problem


def test_held_out_identities_are_capped_disjoint_and_do_not_move_with_the_seed(tmp_path, capsys):
    write_identities(tmp_path, 20, images=2)
    write_image(tmp_path / "alone" / "0.png", 0)
    settings = {"val_fraction": 0.5, "test_fraction": 0.15, "max_held_out": 4, "splits": ("train", "val", "test")}
    data = ReidDataModule(tmp_path, **settings)
    held = {split: {path.parent.name for path in scored(data, split).query_files} for split in ("val", "test")}
    assert (len(held["val"]), len(held["test"]), data.num_classes) == (4, 3, 14)
    assert "4 of 21 identities are held out as val" in capsys.readouterr().out
    trained = {path.parent.name for path in data.train_set.files}
    assert len({*trained, *held["val"], *held["test"]}) == 21
    assert "alone" in trained
    assert has_match(scored(data).queries, scored(data).gallery).all()
    assert ReidDataModule(tmp_path, seed=1, **settings).facts == data.facts
    assert ReidDataModule(tmp_path, split_seed=1, **settings).facts.split.held_names != data.facts.split.held_names


def test_val_fraction_makes_a_benchmarks_queries_the_test_set(tmp_path):
    data = ReidDataModule(write_market(tmp_path), val_fraction=0.3, splits=("train", "val", "test"))
    assert data.num_classes == 5
    assert {path.parent.name for path in scored(data).query_files} == {"bounding_box_train"}
    assert {path.parent.name for path in scored(data, "test").query_files} == {"query"}


def test_a_held_out_identity_stays_out_with_its_new_photos(tmp_path):
    first = ReidDataModule(write_identities(tmp_path, 8))
    write_image(scored(first).query_files[0].with_name("new.png"), 0)
    again = ReidDataModule(tmp_path, saved_split=first.facts.split)
    assert again.facts.fingerprint == first.facts.fingerprint
    assert len(scored(again)) == len(scored(first)) + 1


def test_a_run_that_held_identities_out_is_scored_on_another_benchmarks_queries(tmp_path):
    split = ReidDataModule(write_market(tmp_path / "ours"), val_fraction=0.3).facts.split
    for path in write_market(tmp_path / "theirs").glob("bounding_box_train/*"):
        write_image(path, "someone else")
    for root, folder in (("ours", "bounding_box_train"), ("theirs", "query")):
        data = ReidDataModule(tmp_path / root, val_fraction=0.3, splits=["val"], saved_split=split)
        assert {path.parent.name for path in scored(data).query_files} == {folder}


def test_queries_without_a_match_are_counted_and_refused_when_they_are_all(tmp_path, capsys):
    write_market(tmp_path)
    for path in tmp_path.glob("bounding_box_test/0008*"):
        path.unlink()
    ReidDataModule(tmp_path)
    assert "2 of the val queries have no possible match" in capsys.readouterr().out
    for path in [*tmp_path.glob("bounding_box_test/*_c[23]*"), *tmp_path.glob("query/*_c2*")]:
        path.unlink()
    with pytest.raises(RecipeError, match=r"No query of val .* from another camera.*data\.cameras=false"):
        ReidDataModule(tmp_path)
    assert "(no cameras)" in ReidDataModule(tmp_path, cameras=False).summary()


@pytest.mark.parametrize(
    ("stray", "settings", "message"),
    [
        ("loose.png", {}, "images with no identity: loose.png"),
        ("query/a/0.png", {}, "has queries and no gallery"),
        ("bounding_box_train/cat.png", {}, "cat.png is not named IDENTITY_cCAMERA"),
        (None, {"num_classes": 2}, "less than the data's 3 identities"),
        (None, {"test_fraction": 0.2}, "takes 4 of those, and 2 more to train on"),
        (None, {"images_per_identity": 4, "batch_size": 16}, "Lower data.batch_size to 12"),
        (None, {"images_per_identity": 4, "batch_size": 10}, "should be a multiple"),
    ],
)
def test_unusable_data_is_refused(stray, settings, message, tmp_path):
    write_identities(tmp_path, 5)
    if stray:
        write_image(tmp_path / stray, 0)
    with pytest.raises(RecipeError, match=message):
        ReidDataModule(tmp_path, **settings)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=30), st.integers(2, 6), st.integers(2, 4))
def test_batches_have_p_identities_of_k_images(counts, identities, each):
    assume(len(counts) >= identities)
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.repeat(np.arange(len(counts)), counts))
    batches = IdentityBatches(labels, identities * each, each)
    order = batches.order(generator)
    assert len(order) == len(batches) > 0
    for batch in labels[order].reshape(-1, identities, each):
        assert (batch == batch[:, :1]).all()
        assert len(set(batch[:, 0])) == identities
    plenty = order[np.array(counts)[labels[order]] >= each]
    assert len(set(plenty)) == len(plenty)


def test_each_augmentation_does_what_its_key_says():
    spec = InputSpec(size=(32, 16), resize="squash", crop_ratio=1)
    pixels = np.full((32, 16, 3), 255, np.uint8)
    pixels[12:20, 4:8] = 50

    def augmented(**keys):
        torch.manual_seed(1)
        return (
            for_training(Image.fromarray(pixels), spec, AugmentConfig(**{"flip": 0, **keys})).permute(1, 2, 0).numpy()
        )

    assert (augmented() == pixels).all()
    assert (augmented(flip=1) == pixels[:, ::-1]).all()
    assert set(augmented(shift=3).flat) == {0, 50, 255}
    assert 0.02 <= (augmented(erasing=1) == [124, 116, 104]).all(2).mean() <= 0.42
    warped = augmented(affine=0.2)
    assert warped.min() == 50
    assert (warped != pixels).any()


@pytest.mark.parametrize("form", ["folders", "column", "files"])
@pytest.mark.parametrize(
    ("known", "asked", "prefix"),
    [("train", "test", "cow"), ("database", "val", "cow"), ("database", "query", ""), ("database", "test", "")],
)
def test_a_closed_set_is_scored_against_its_known_images(form, known, asked, prefix, tmp_path, capsys):
    rows = {known: [], asked: []}
    for animal, shot in np.ndindex(6, 4):
        split = known if shot else asked
        name = f"{split if form == 'folders' else 'photos'}/{prefix}{animal}/{shot}.png"
        write_image(tmp_path / "herd" / name, animal)
        rows[split].append(f"{name},{prefix}{animal}")
    if form == "column":
        lines = (f"{row},{split}" for split in rows for row in rows[split])
        (tmp_path / "herd/metadata.csv").write_text("\n".join(["path,identity,split", *lines]))
    for split in rows if form == "files" else ():
        (tmp_path / f"herd/{split}.csv").write_text("\n".join(["path,identity", *rows[split]]))
    split = "val" if asked == "val" else "test"
    summary = ReidDataModule(tmp_path / "herd", splits=["train", split]).summary()
    assert f"18 train images of 6 identities; 6 {split} queries in a gallery of 18" in summary
    assert f"6 of the 6 {split} identities are training identities" in capsys.readouterr().out


def test_numbers_that_two_folders_share_are_other_identities_and_it_is_said(tmp_path, capsys):
    for split, animal, shot in np.ndindex(2, 3, 2):
        write_image(tmp_path / "herd" / ("train", "test")[split] / f"{animal}/{shot}.png", animal, split)
    assert "6 test queries in a gallery of 6" in ReidDataModule(tmp_path / "herd", splits=["test"]).summary()
    assert "add data.closed_set=true" in capsys.readouterr().out
    closed = ReidDataModule(tmp_path / "herd", splits=["test"], closed_set=True)
    assert closed.scored_sets["test"][0].gallery_files.name(0).startswith(("0/", "train/"))
    assert len(closed.scored_sets["test"][0]) == 12
    for name, keys, gallery in (("apart", {}, 6), ("same", {"data.closed_set": True}, 6 + 6)):
        packed = ReidDataModule(pack(tmp_path / "herd", name, {"task": "reid", **keys}), splits=["test"])
        assert len(packed.scored_sets["test"][0]) == gallery


@pytest.mark.parametrize(
    ("parts", "prefix", "queries", "gallery"),
    [
        ({"train": 4, "test": 2}, "", 12, 12),
        ({"train": 4, "test": 2}, "cow", 12, 24),
        ({"database": 4, "val": 1, "test": 2}, "", 12, 30),
        ({"train": 2, "database": 4, "query": 1}, "", 6, 24),
        ({"database": 4, "query": 1, "test": 2}, "cow", 6, 12),
    ],
)
def test_a_pack_and_a_table_keep_their_sources_protocol(parts, prefix, queries, gallery, tmp_path):
    for seed, (split, shots) in enumerate(parts.items()):
        for animal, shot in np.ndindex(6, shots):
            write_image(tmp_path / f"herd/{split}/{prefix}{animal}/{shot}.png", animal, seed)
    pack("herd", "packed", {"task": "reid", "workers": 0})
    check("demo_reid", tiny("herd", data__batch_size=4), output="table.csv")
    for root in ("herd", "packed", "table.csv"):
        assert f"{queries} test queries in a gallery of {gallery} " in ReidDataModule(root, splits=["test"]).summary()


def test_a_run_from_before_closed_sets_keeps_its_protocol_when_it_resumes(tmp_path, capsys):
    for split, animal, shot in np.ndindex(3, 6, 3):
        write_image(tmp_path / "herd" / ("train", "val", "test")[split] / f"cow{animal}/{shot}.png", animal, split)
    unbroken = train_tiny("herd", data__closed_set=False)
    with pytest.raises(Interrupted):
        train_tiny("herd", data__closed_set=False, run_dir="old", **stop_at(1))
    config = tmp_path / "old" / "config.yaml"
    config.write_text(config.read_text().replace("  closed_set: false\n", ""))
    assert "closed_set" not in config.read_text()
    assert train_tiny("herd", run_dir="old", resume="auto").metrics == unbroken.metrics
    assert "are training identities" not in capsys.readouterr().out


def test_a_key_says_whether_a_set_is_closed_also_under_a_root_of_its_own(tmp_path, capsys):
    for split, animal, shot in np.ndindex(2, 6, 3):
        write_image(tmp_path / "herd" / ("train", "test")[split] / f"cow{animal}/{shot}.png", animal, split)
    [opened] = ReidDataModule("herd", splits=["test"], closed_set=False).scored_sets["test"]
    [closed] = ReidDataModule("herd/train", val_root="herd/test", closed_set=True).scored_sets["val"]
    assert (len(opened), len(closed)) == (18, 36)
    run = train_tiny("herd/train", data__val_root="herd/test")
    assert "If they are the same, data.closed_set=true" in capsys.readouterr().out
    predict(run.dir, input="herd/test", gallery="herd/train", false_accept=0.5, output="matches.csv")
    assert "Those are of identities that were trained on" in capsys.readouterr().out
