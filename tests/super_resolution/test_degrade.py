import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from lightning_recipes import RecipeError, evaluate, load, load_recipe
from lightning_recipes.super_resolution.config import DegradeConfig
from lightning_recipes.super_resolution.data import SuperResolutionDataModule
from lightning_recipes.super_resolution.pixels.degrade import Round, degraded, draw_rounds
from support.runs import assert_identical, weights
from support.super_resolution import broken_and_resumed, photo, save, train_tiny

DEGRADATION = {"blur": [0.2, 2], "filters": ["box", "lanczos"], "noise": [1, 15], "jpeg": [35, 95], "second_round": 0.5}
KEYS = {f"degrade__{key}": value for key, value in DEGRADATION.items()}


def after(pixels, *rounds, part=None):
    return degraded(pixels, rounds, np.random.default_rng(0), part)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("sigma", [0.3, 1.1, 4])
def test_blur_is_scipys(sigma, dtype):
    sharp = photo(dtype=dtype)
    expected = ndimage.gaussian_filter(sharp.astype(float), (sigma, sigma, 0), mode="reflect", truncate=3)
    np.testing.assert_allclose(after(sharp, Round(blur=sigma)), expected, atol=0.52)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("name", ["bicubic", "bilinear", "box", "lanczos"])
def test_each_filter_is_pillows_after_scipys_blur(name, scale):
    sharp = photo(72, 60, 1)
    # Pillow does not mirror at an edge, so it is given a mirrored margin.
    blurred = np.pad(ndimage.gaussian_filter(sharp[..., 0].astype(np.float32), 0.8, truncate=3), 3 * scale, "symmetric")
    expected = Image.fromarray(blurred).resize((60 // scale + 6, 72 // scale + 6), Image.Resampling[name.upper()])
    ours = after(sharp, Round(scale, name, blur=0.8))[..., 0]
    np.testing.assert_allclose(ours, np.array(expected)[3:-3, 3:-3].clip(0, 255), atol=0.51)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("quality", [10, 60, 95])
def test_jpeg_is_pillows(quality, channels):
    sharp, file = photo(channels=channels), io.BytesIO()
    Image.fromarray(sharp.squeeze()).save(file, "JPEG", quality=quality)
    np.testing.assert_array_equal(after(sharp, Round(quality=quality)).squeeze(), np.array(Image.open(file)))


@pytest.mark.parametrize(("dtype", "level"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("grey", [False, True])
def test_noise_is_gaussian_and_grey_or_independent(grey, dtype, level):
    flat = np.full((200, 200, 3), 128 * level, dtype)
    noise = (after(flat, Round(noise=20, grey_noise=grey)) / level - 128).reshape(-1, 3)
    np.testing.assert_allclose(np.quantile(noise, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), [-40, -20, 0, 20, 40], atol=1)
    np.testing.assert_allclose(np.corrcoef(noise.T), np.ones((3, 3)) if grey else np.eye(3), atol=0.02)


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_a_patch_is_a_cut_from_the_whole_degraded_image(scale):
    sharp, generator = photo(61 * scale, 70 * scale), np.random.default_rng(scale)
    config = DegradeConfig(**DEGRADATION | {"noise": None})
    for top, left in [(0, 0), (49, 58), *generator.integers(49, size=(10, 2))]:
        rounds = draw_rounds(config, scale, generator)
        patch = after(sharp, *rounds, part=[(top, top + 12), (left, left + 12)])
        np.testing.assert_array_equal(patch, after(sharp, *rounds)[top : top + 12, left : left + 12])


def test_draws_fill_their_ranges_and_keep_their_chances():
    generator = np.random.default_rng(0)
    draws = [draw_rounds(DegradeConfig(**DEGRADATION, skip=0.2), 4, generator) for _ in range(3000)]
    assert all(np.prod([each.shrink for each in rounds]) == 4 for rounds in draws)
    assert np.mean([len(rounds) == 2 for rounds in draws]) == pytest.approx(0.5, abs=0.03)
    for field, bounds in (
        ("blur", DEGRADATION["blur"]),
        ("noise", DEGRADATION["noise"]),
        ("quality", DEGRADATION["jpeg"]),
    ):
        values = [value for rounds in draws if (value := getattr(rounds[0], field))]
        assert [min(values), max(values)] == pytest.approx(bounds, abs=0.05)
        assert len(values) / len(draws) == pytest.approx(0.8, abs=0.03)


def test_some_inputs_stay_clean_and_targets_never_change(photos):
    def batch(**degrade):
        data = SuperResolutionDataModule(photos, degrade=degrade, patch_size=8, batch_size=200, workers=0, seed=1)
        return next(iter(data.train_dataloader()))

    clean, mixed = batch(), batch(**DEGRADATION, clean=0.3)
    assert torch.equal(clean["target"], mixed["target"])
    assert (clean["image"] == mixed["image"]).flatten(1).all(1).float().mean() == pytest.approx(0.3, abs=0.1)


def test_a_resumed_run_is_exact_and_validation_sees_fixed_inputs(photos):
    keys = KEYS | {"ema__decay": 0.5, "augment__grey": 0.3}
    unbroken = train_tiny(photos, "compact", data__workers=1, **keys)
    assert_identical(weights(broken_and_resumed(photos, "compact", 2, "broken", **keys)), weights(unbroken))
    bicubic = unbroken.metrics["val/psnr_bicubic"]
    assert evaluate(unbroken, {"seed": 5}).metrics["val/psnr_bicubic"] == bicubic
    assert evaluate(unbroken, {"degrade.clean": 1}).metrics["val/psnr_bicubic"] > bicubic + 1


@pytest.mark.parametrize("winner", ["raw", "ema"])
def test_the_average_is_scored_beside_the_raw_weights_and_can_be_the_model(winner, photos, reports):
    run = train_tiny(photos, "compact", ema__decay=0.9, ema__warmup=False, monitor=f"val/psnr_{winner}")
    assert run.metrics["val/psnr_raw"] != run.metrics["val/psnr_ema"]
    assert "val/psnr_bicubic_ema" not in run.metrics
    assert "Bicubic, ours and the truth" in (run.dir / "report.html").read_text()
    assert evaluate(run).metrics["val/psnr"] == run.metrics["val/psnr"] == run.metrics[f"val/psnr_{winner}"]


@pytest.mark.parametrize("network", ["compact", "edsr"])
def test_scale_one_trains_on_made_inputs(network, photos):
    run = train_tiny(photos, network, data__scale=1, degrade__noise=10, scoring__color="rgb")
    assert run.metrics["val/psnr_bicubic"] == pytest.approx(20 * np.log10(255 / 10), abs=0.3)
    assert load(run).predict(photo(5, 7))[0].pixels.shape == (5, 7, 3)


def test_scale_one_takes_given_pairs_as_they_are(tmp_path, capsys):
    for n in range(4):
        save(tmp_path / "pairs" / "GT" / f"{n}.png", photo(seed=n))
        save(tmp_path / "pairs" / "LQ" / f"{n}.png", photo(seed=n) + 5)
    run = train_tiny(tmp_path / "pairs", "compact", data__scale=1, degrade__noise=30, scoring__color="rgb")
    assert run.metrics["val/psnr_bicubic"] == pytest.approx(20 * np.log10(255 / 5))
    assert "degrade.* has no effect on the training pairs" in capsys.readouterr().out


def test_scale_one_needs_inputs(photos):
    with pytest.raises(RecipeError, match="each would be its own"):
        train_tiny(photos, data__scale=1)


@pytest.mark.parametrize("bad", ["noise=[9,3]", "jpeg=0", "blur=[1,2,3]", "filters=[nearest]", "clean=2"])
def test_a_bad_range_is_refused_by_name(bad):
    with pytest.raises(RecipeError, match=f"degrade.{bad.partition('=')[0]}"):
        load_recipe("sr_photo", [f"degrade.{bad}"])
