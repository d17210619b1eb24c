import numpy as np
import pytest
from PIL import Image

from lightning_recipes import RecipeError
from lightning_recipes.data.images import mirror, read_image, resampling, resized_crop, to_tensor
from lightning_recipes.schema.spec import InputSpec
from support.databases import as_file, photo


def inner_part(width, height):
    return width // 5, height // 7, width - 9, height - 3


def by_pillow(source, size, spec):
    image = read_image(source, spec.channels)
    return to_tensor(image.crop(inner_part(*image.size)).resize(size[::-1], resampling(spec))).float()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(30, 20), (70, 90)])
def test_a_crop_is_pillows_from_any_source(interpolation, channels, size):
    pixels, spec = photo(0), InputSpec(interpolation=interpolation, channels=channels)
    clear = np.dstack([pixels, pixels[..., 0]])
    for source in (pixels, pixels[..., :1], clear, Image.fromarray(pixels), as_file(clear), as_file(pixels, "JPEG")):
        crop = resized_crop(source, inner_part, size, spec)
        assert (crop - by_pillow(source, size, spec)).abs().max() <= 2
        assert mirror(crop).equal(crop.flip(2))


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize(("side", "scale"), [(200, 1), (120, 2), (60, 4), (30, 8)])
def test_a_large_jpeg_is_decoded_smaller_but_never_below_the_crop(turn, side, scale, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = turn
    source = as_file(Image.fromarray(photo(1, 40, 50)).resize((503, 397)), "JPEG", quality=95, exif=exif)
    expected, decoded, crop = by_pillow(source, (side, side), InputSpec()), [], Image.Image.crop
    monkeypatch.setattr(Image.Image, "crop", lambda image, box: decoded.append(max(image.size)) or crop(image, box))
    # The box moves to the nearest decoded pixel. A wrong turn would be some 60 levels off.
    assert (resized_crop(source, inner_part, (side, side), InputSpec()) - expected).abs().mean() < scale + 0.5
    assert decoded == ([] if turn == scale == 1 else [-(-503 // scale)])  # The test below has that case.


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0},
        {"subsampling": 1},
        {},
        {"progressive": True},
        {"restart_marker_blocks": 2},
        {"keep_rgb": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("grey", [False, True])
def test_a_jpeg_that_is_decoded_down_to_its_crop_gives_pillows_very_pixels(options, grey, capfd):
    noise = np.random.default_rng(0).integers(0, 256, (70, 45, 3), np.uint8)
    source = as_file(noise[..., 0] if grey else noise, "JPEG", **options)
    whole = to_tensor(read_image(source))
    for bottom in range(8, 71):
        crop = resized_crop(source, lambda *_, bottom=bottom: (3, 2, 45, bottom), (bottom - 2, 42), InputSpec())
        assert crop.equal(whole[:, 2:bottom, 3:])
    assert capfd.readouterr().err == ""


def test_a_cut_off_jpeg_is_refused_even_where_the_crop_is_whole(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(as_file(photo(0, 64, 64), "JPEG")[:-100])
    with pytest.raises(RecipeError, match=r"cut\.jpg: image file is truncated"):
        resized_crop(tmp_path / "cut.jpg", lambda *_: (0, 0, 8, 8), (8, 8), InputSpec())
