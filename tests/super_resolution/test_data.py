import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_recipes import RecipeError, check, evaluate
from lightning_recipes.super_resolution.data import SuperResolutionDataModule
from lightning_recipes.super_resolution.pixels.resize import downscale
from support.super_resolution import photo, save, tiny, train_tiny, write_photos


def data(root, splits=("train", "val"), **keys):
    return SuperResolutionDataModule(root, splits=splits, **{"patch_size": 8, "workers": 0, **keys})


def pixels(tensor):
    return tensor.permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("scale", "high", "low"),
    [
        (2, "HR/a.png", "LR_bicubic/X2/ax2.png"),
        (3, "GTmod12/a.png", "LRbicx3/a.png"),
        (2, "hr/x/a.tif", "lr/x/a.png"),
        (4, "val/GT/a.png", "val/LQ/X4/a_x4.bmp"),
        (4, "DIV2K_valid_HR/0801.png", "DIV2K_valid_LR_bicubic/X4/0801x4.png"),
        (8, "DIV2K_valid_HR/DIV2K_valid_HR/0801.png", "DIV2K_valid_LR_x8/DIV2K_valid_LR_x8/0801x8.png"),
    ],
)
@pytest.mark.parametrize("rounded_up", [0, 1])
def test_given_inputs_are_found_and_aligned(scale, high, low, rounded_up, tmp_path):
    truth, given = photo(41, 47), photo(41 // scale + rounded_up, 47 // scale + rounded_up, seed=1)
    save(tmp_path / high, truth)
    save(tmp_path / low, given)
    for other in ("LRbicx2/a.png", "LR_bicubic/X3/ax3.png", "DIV2K_valid_LR_unknown/X4/0801x4.png"):
        if scale > 3:
            save(tmp_path / other, given)
    (samples,) = data(tmp_path, ["val"], scale=scale).scored_sets["val"]
    sample, height, width = samples.sample(0, 0), 41 // scale, 47 // scale
    assert len(samples) == 1
    np.testing.assert_array_equal(pixels(sample["image"]), given[:height, :width])
    np.testing.assert_array_equal(pixels(sample["target"]), truth[: height * scale, : width * scale])


def test_div2k_is_split_as_it_ships_and_bicubic_makes_what_it_lacks(tmp_path):
    for split, count in (("train", 3), ("valid", 2)):
        for file in write_photos(tmp_path / f"DIV2K_{split}_HR", count):
            save(tmp_path / f"DIV2K_{split}_LR_bicubic/X2/{file.stem}x2.png", photo(20, 22))
    assert data(tmp_path).summary() == "3 train pairs, 2 val pairs at ×2"
    made = data(tmp_path, scale=3).scored_sets["val"][0].sample(1, 0)
    np.testing.assert_array_equal(pixels(made["image"]), downscale(photo(seed=1), 3))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["HR/a.png", "LR/X3/a.png"], "holds no inputs for ×2"),
        (["Set5/HR/a.png", "Set5/LR_bicubic/X2/a.png", "b.png"], "seems to hold low-resolution inputs"),
        (["HR/a.png", "GT/a.png"], "several sets of high-resolution images"),
        (["train/a.png", "Training/a.png"], "two train folders"),
        (["val/a.png"], "has no train set"),
        (["a.png"], "too few different images to hold out a val set"),
        ([], "holds no images"),
    ],
)
def test_an_unclear_layout_is_refused(files, message, tmp_path):
    for name in files:
        save(tmp_path / name, photo())
    with pytest.raises(RecipeError, match=message):
        data(tmp_path)


def test_every_problem_is_listed_at_once(tmp_path):
    root = tmp_path / "pairs"
    sizes = {
        "good": (40, 20),
        "lonely": (40, 0),
        "orphan": (0, 20),
        "ratio": (40, 13),
        "small": (14, 7),
        "junk": (40, 20),
    }
    for name, sides in sizes.items():
        for folder, side in zip(("HR", "LR"), sides, strict=True):
            if side:
                save(root / "train" / folder / f"{name}.png", photo(side, side))
    (root / "train/HR/junk.png").write_text("no image")
    save(root / "val/speck.png", photo(15, 40))
    with pytest.raises(RecipeError) as raised:
        train_tiny(root, run_dir="run")
    expected = ["lonely.png has no partner", "orphan.png has no partner", "ratio.png is 13×13, which is not 1/2"]
    expected += ["small.png is 14×14, smaller than a patch", "speck.png is 40×15, smaller than what can be scored"]
    for words in (*expected, "junk.png: it is not an image", "data.skip_small=true"):
        assert words in str(raised.value)
    assert not (tmp_path / "run").exists()

    checkup = check("demo_sr", tiny(root))
    assert len(checkup.problems) == 6
    assert all(words in "".join(checkup.problems) for words in expected)
    assert checkup.counts == {"train": 4, "train/inputs": 4, "val": 1}


def test_an_album_beside_a_split_is_not_left_out_in_silence(tmp_path, capsys):
    for album in ("Training", "holiday"):
        write_photos(tmp_path / album, 2)
    assert len(data(tmp_path, ["train"]).train_set) == 2
    assert "holiday is in no split" in capsys.readouterr().out


def test_small_images_are_left_out_on_request(tmp_path, capsys):
    write_photos(tmp_path, 2)
    save(tmp_path / "small.png", photo(15, 40))
    assert len(data(tmp_path, ["train"], skip_small=True).train_set) == 2
    assert "small.png" in capsys.readouterr().out


def test_patches_are_aligned_and_take_every_place_and_orientation(tmp_path):
    low = np.arange(5 * 6, dtype=np.uint8).reshape(5, 6, 1)
    save(tmp_path / "LR/a.png", low)
    save(tmp_path / "HR/a.png", low.repeat(3, 0).repeat(3, 1))
    for augment, views in (({}, 8), ({"quarter_turns": False}, 2), ({"quarter_turns": False, "flip": 0}, 1)):
        module = data(tmp_path, ["train"], scale=3, patch_size=4, channels=1, batch_size=600, augment=augment)
        batch = next(iter(module.train_dataloader()))
        assert torch.equal(batch["target"], batch["image"].repeat_interleave(3, 2).repeat_interleave(3, 3))
        assert len(batch["image"].unique(dim=0)) == 2 * 3 * views


def test_sixteen_bits_reach_the_batch_beside_eight_and_grey(tmp_path):
    deep, grey = photo(16, 16, dtype=np.uint16), photo(16, 16, 1)
    save(tmp_path / "a.png", deep)
    save(tmp_path / "b.png", grey)
    module = data(tmp_path, ["train"], batch_size=2, augment={"quarter_turns": False, "flip": 0})
    batch = next(iter(module.train_dataloader()))
    first, second = batch["index"].argsort().tolist()
    assert module.facts.bits == 16
    np.testing.assert_array_equal(pixels(batch["target"][first]), deep)
    np.testing.assert_array_equal(pixels(batch["image"][first]), downscale(deep, 2))
    np.testing.assert_array_equal(pixels(batch["target"][second]), grey.repeat(3, 2).astype(int) * 257)


def test_a_turned_photo_pairs_with_its_upright_input(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "LR/a.png", photo(30, 10))
    (tmp_path / "HR").mkdir()
    Image.fromarray(photo(20, 60)).save(tmp_path / "HR/a.png", exif=exif)
    sample = data(tmp_path, ["val"]).scored_sets["val"][0].sample(0, 0)
    np.testing.assert_array_equal(pixels(sample["target"]), np.rot90(photo(20, 60), -1))


def test_the_split_follows_split_seed_alone(tmp_path, capsys):
    write_photos(tmp_path, 10)
    keys = {"val_fraction": 0.3, "test_fraction": 0.2}
    files = [{high.source for _, high in part.images} for part in data(tmp_path, ("train", "val", "test"), **keys).sets]
    assert (*map(len, files), len(set.union(*files))) == (5, 3, 2, 10)
    facts = data(tmp_path, **keys).facts
    assert data(tmp_path, seed=1, **keys).facts == facts != data(tmp_path, split_seed=1, **keys).facts
    assert len(data(tmp_path).scored_sets["val"][0]) == 1
    assert len(data(tmp_path, val_root=tmp_path).train_set) == 10
    assert "trained on 10 of the 10 val images" in capsys.readouterr().out


def test_evaluate_keeps_to_the_runs_split(tmp_path, capsys):
    files = write_photos(tmp_path / "mine", 8)
    run = train_tiny(tmp_path / "mine", data__val_fraction=0.25)
    with pytest.raises(RecipeError, match="has no test set"):
        evaluate(run, split="test")
    shutil.copytree(tmp_path / "mine", tmp_path / "grown")
    write_photos(tmp_path / "grown/new", 8, seed=1)
    assert evaluate(run, {"data.root": tmp_path / "grown"}).metrics == pytest.approx(run.metrics)
    # The names are the same, and the pictures are not.
    assert evaluate(run, {"data.root": tmp_path / "grown/new"}).metrics["val/count"] == 8
    assert "Warning" not in capsys.readouterr().out
    evaluate(run, {"data.test_root": files[0].parent}, split="test")
    assert "The run trained on 6 of the 8 test images" in capsys.readouterr().out
