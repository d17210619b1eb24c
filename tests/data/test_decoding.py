"""Sound files are read whatever their metadata, and others are refused for the true reason."""

import base64
import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from lightning_recipes import RecipeError
from lightning_recipes.data.images import for_scoring, read_image, to_tensor
from lightning_recipes.schema.spec import InputSpec, scoring_view
from support.databases import as_file, photo

PIXELS = photo(0, 40, 56)
PNG, JPEG = as_file(PIXELS), as_file(PIXELS, "JPEG")


def chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def segment(marker, content):
    return bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content


def test_avif_is_read_under_any_name(tmp_path):
    (tmp_path / "saved.jpg").write_bytes(as_file(np.full((24, 32, 3), (200, 90, 30), np.uint8), "AVIF"))
    assert np.abs(np.asarray(read_image(tmp_path / "saved.jpg"), int) - (200, 90, 30)).max() <= 3


# Made with pillow-heif, since our decoder cannot write: 32×16, orange beside blue, stored on its side as phones do.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAcdtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAAB6wABAAAAAAAAAPsAAgAAAAAC5gABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABBmlwcnAAAADlaXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH/"
    "/wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqrprm4CGgwIAAAAyAAAADAIRiAAEABkQBwXPBiQAAABNjb2xy"
    "bmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFwAAAAIAAAAAEAAAAQAAAAAf///+AAAAAC////0AAAAAIAAAAQcGl4aQAAAAAD"
    "CAgIAAAACWlyb3QDAAAAGWlwbWEAAAAAAAAAAQABBoECAwWEhgAAABppcmVmAAAAAAAAAA5jZHNjAAIAAQABAAABJ21kYXQAAAD3KAGvBjIc/Khw"
    "iSDwvsBP//9xV/Zfi82k6r9xDnS/xVU//7OKO31wj+hmf+FIJ+sU3dS+rcxJFa8+1c5j8/AyRwby1yiLOZK6izClIdUI441PNNVX7mP7l9kPHtT2"
    "iXT0UpmM1odgXFD5JvRUkz5RYEawCvQ2zenFcGaC75guSzvFxICH7KxDbp8M9IIAIO+kqcK94NZOST3BaYCFakwLhJmcQ7KV65QiBH7mDbk2nsw2"
    "raCtGDysUjFyCZMJMRusiLh29mdsSoqa+xG9pNneGVV5fXj2f6R8refPtj35Bw0Cy0IHvXerw2mtqMVqqLoq2fhDk2iutwAAAAZFeGlmAABNTQAq"
    "AAAACAABARIAAwAAAAEABgAAAAAAAA=="
)


def test_only_a_heic_file_needs_its_decoder(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    assert read_image(as_file(photo(0))).size
    with pytest.raises(RecipeError, match=r"decoder is missing.*pi_heif"):
        read_image(HEIC)


def test_heic_is_read_and_turned_once():
    pixels = np.asarray(read_image(HEIC), int)
    assert pixels.shape == (32, 16, 3)
    assert np.abs(pixels[[4, 28], 8] - [(200, 90, 30), (20, 60, 220)]).max() <= 6


TAGS = {256: 8, 257: 8, 258: 16, 259: 1, 262: 1, 273: 200, 277: 13, 278: 8, 279: 1664}
ENTRIES = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in TAGS.items())
THIRTEEN_BANDS = b"II*\0" + struct.pack("<IH", 8, len(TAGS)) + ENTRIES + bytes(2000)
tifffile.imwrite(FLOATS := io.BytesIO(), np.zeros((8, 8, 3), np.float32), photometric="rgb")
LONG = zlib.compress(b"x" * 3_000_000)


@pytest.mark.parametrize("place", [33, -12], ids=["before", "after"])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + LONG),
        chunk(b"iCCP", b"profile\0\0" + LONG),
        chunk(b"iCCP", b"profile\0\7abc"),
        chunk(b"tEXt", b"Comment\0hello", checksum=1),
        chunk(b"pHYs", b"\1"),
    ],
    ids=["long text", "long profile", "odd profile", "wrong checksum", "short chunk"],
)
def test_a_png_is_read_whatever_its_metadata(extra, place):
    assert np.array_equal(read_image(PNG[:place] + extra + PNG[place:]), PIXELS)


@pytest.mark.parametrize(
    "extra",
    [segment(0xE0, b"JFIF\0"), segment(0xE2, b"ICC_PROFILE\0"), segment(0xE1, b"Exif\0\0II*\0\xff\xff\xff\xff")],
    ids=["short JFIF", "short profile", "bad EXIF"],
)
def test_a_jpeg_is_read_whatever_its_metadata(extra):
    assert np.array_equal(read_image(JPEG[:2] + extra + JPEG[2:]), read_image(JPEG))


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_pixels(options):
    whole = as_file(PIXELS, "JPEG", **options)
    if "progressive" not in options:
        assert np.array_equal(read_image(whole[:-2]), read_image(whole))
    for length in range(len(whole) - 300, len(whole) - 8):
        with pytest.raises(RecipeError, match="Cannot read"):
            read_image(whole[:length])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (
            THIRTEEN_BANDS,
            "13 bands of 16-bit integers",
        ),
        (FLOATS.getvalue(), "3 bands of 32-bit floats"),
        (imagecodecs.jpeg8_encode(np.zeros((8, 8), np.uint16), bitspersample=12), "JPEG file .*12-bit"),
        (imagecodecs.jpegxl_encode(PIXELS), "JPEG XL"),
        (imagecodecs.jpeg2k_encode(PIXELS), "JPEG 2000"),
        (bytes(128) + b"DICM", "DICOM"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (b"", "empty"),
        (b"hello", "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_true_reason(content, reason):
    with pytest.raises(RecipeError, match=f"Cannot read x.jpg: .*{reason}"):
        read_image(bytes(content), name="x.jpg")


@pytest.mark.parametrize("shape", [(1, 400), (400, 1), (3, 301)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_strip_is_never_resized_whole(shape, interpolation, monkeypatch):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    spec = InputSpec(size=(24, 24), interpolation=interpolation)
    size, box = scoring_view(*image.size, spec)
    expected, sizes = to_tensor(image.resize(size, Image.Resampling[interpolation.upper()]).crop(box)), []
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *given: sizes.append(given[1]) or resize(*given))
    assert (for_scoring(image, spec).int() - expected).abs().max() <= 1
    assert sizes == [(24, 24)]
