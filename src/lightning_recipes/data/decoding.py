"""Opening an image file: the formats that are read, depths above 8 bits, flaws that are mended, and refusals."""

import io
import logging
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.schema.spec import PixelRange

T = TypeVar("T")

MAX_PIXELS = 170_000_000
"""Above a 150-megapixel camera. A larger image is refused before it is decoded."""

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
_FAILURES = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, IndexError, struct.error)
_PNG, _JPEG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"
# Each signature with its offset.
_OTHER_FORMATS = {
    "JPEG XL": ((0, b"\xff\x0a"), (4, b"JXL ")),
    "JPEG 2000": ((0, b"\xff\x4f\xff\x51"), (4, b"jP  ")),
    "DICOM": ((128, b"DICM"),),
    "OpenEXR": ((0, b"v/1\x01"),),
    "Photoshop": ((0, b"8BPS"),),
    "PDF": ((0, b"%PDF"),),
    "NumPy": ((1, b"NUMPY"),),
    "SVG": ((0, b"<svg"),),
}

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


def _open_heif(file: Any, name: Any) -> Any:
    import pi_heif  # It is under the LGPL, so whoever reads no HEIC may leave it out.

    return pi_heif.HeifImageFile(file, name)


Image.register_open("HEIF", _open_heif, lambda head: head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS)
# Pillow logs a TIFF's band count as an error, which our own message gives with the file's name.
logging.getLogger(TiffImagePlugin.__name__).addHandler(logging.NullHandler())


def with_image(work: Callable[[Image.Image], T], source: str | os.PathLike[str] | bytes, name: str | None = None) -> T:
    """`work` of an image whose header alone has been read. If that fails to decode it, the error names the file."""
    name = name or ("an encoded image" if isinstance(source, bytes) else str(source))
    with warnings.catch_warnings():
        # Pillow warns of odd metadata, and of sizes that are under our own limit.
        warnings.simplefilter("ignore")
        try:
            try:
                return _attempt(work, source)
            except _FAILURES as error:
                content = encoded_bytes(source if isinstance(source, bytes) else Path(source))
                with suppress(*_FAILURES):
                    if (mended := _mended(content)) != content:
                        return _attempt(work, mended)
                raise RecipeError(f"Cannot read {name}: {_reason(content, error)}.") from None
        except ImportError as error:
            raise RecipeError(f"Cannot read {name}: its decoder is missing ({first_line(error)}).") from None
        except Image.DecompressionBombError:
            raise RecipeError(f"Cannot read {name}: it has more than {MAX_PIXELS:,} pixels.") from None


def encoded_bytes(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        return source.read_bytes()
    except OSError as error:
        raise RecipeError(f"Cannot read {source}: {error.strerror}.") from None


def is_image(path: str) -> bool:
    """Tells an image by its first bytes, whatever its name."""
    with suppress(OSError), Path(path).open("rb") as file:
        return _format_of(file.read(16)) not in (None, "PPM", "BMP")  # Text can start as those two do.
    return False


def _attempt(work: Callable[[Image.Image], T], source: str | os.PathLike[str] | bytes) -> T:
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r", _FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return work(image)


# Mending


def _mended(content: bytes) -> bytes:
    """The file without the metadata that Pillow may have refused, and with an end marker if only that is missing."""
    if content.startswith(_PNG):
        return _bare_png(content)
    if not content.startswith(_JPEG):
        return content
    bare = _bare_jpeg(content)
    return bare + _JPEG_END if not bare.endswith(_JPEG_END) and _has_every_block(bare) else bare


def _bare_png(content: bytes) -> bytes:
    parts, start = [_PNG], len(_PNG)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        if kind[:1].isupper() or kind in (b"tRNS", b"eXIf"):
            parts.append(content[start : start + length + 12])
        start += length + 12
    return b"".join(parts)


def _bare_jpeg(content: bytes) -> bytes:
    # EXIF (E1) holds the orientation, and Adobe's segment (EE) the colour space.
    kept = (part for marker, part in jpeg_segments(content) if not 0xE0 <= marker <= 0xEF or marker in (0xE1, 0xEE))
    return b"".join([content[:2], *(content[part] for part in kept)])


def jpeg_segments(content: bytes) -> Iterator[tuple[int, slice]]:
    """The marker and the place of each segment of a JPEG's header, and at last 0 and all that follows."""
    start = 2
    while start + 4 <= len(content) and content[start] == 0xFF and content[start + 1] not in (0xDA, 0xFF):
        marker, length = struct.unpack_from(">xBH", content, start)
        yield marker, slice(start, start := start + length + 2)
    yield 0, slice(start, None)


def _has_every_block(jpeg: bytes) -> bool:
    """The decoder invents what a cut-off file lacks, from whatever follows the cut, or as plain grey."""

    def pixels(image: Image.Image) -> bytes | None:
        return None if image.info.get("progressive") else image.tobytes()

    plain, padded = (_attempt(pixels, jpeg + padding + _JPEG_END) for padding in (b"", b"\xaa" * 256))
    return plain is not None and plain == padded and not plain.endswith(b"\x80" * 3)


# Refusing


def _format_of(head: bytes) -> str | None:
    Image.init()
    return next((name for name in _FORMATS if (accepts := Image.OPEN[name][1]) and accepts(head) is True), None)


def _reason(content: bytes, error: Exception) -> str:
    if not isinstance(error, Image.UnidentifiedImageError):
        return getattr(error, "strerror", None) or first_line(error).rstrip(".")
    if not content:
        return "the file is empty"
    if kind := _format_of(content[:16]):
        try:  # `Image.open` hides what the format's own reader says.
            Image.OPEN[kind][0](io.BytesIO(content), "")
        except _FAILURES as refusal:
            error = refusal
        layout = kind == "TIFF" and _tiff_layout(content)
        return layout or f"it is a damaged or unsupported {kind} file ({first_line(error).rstrip('.')})"
    for other, signatures in _OTHER_FORMATS.items():
        if any(content.startswith(signature, offset) for offset, signature in signatures):
            return f"it is a {other} file, a format that is not read. Convert it to PNG or JPEG"
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the image with `git lfs pull`"
    if content.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page, as a failed download leaves"
    return "it is not an image in a known format"


def _tiff_layout(content: bytes) -> str | None:
    """Describes a TIFF whose bands Pillow has no mode for."""
    with suppress(*_FAILURES, KeyError):
        tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == 43 else 8])  # 43 is BigTIFF.
        file = io.BytesIO(content)
        file.seek(tags.next)
        tags.load(file)
        bands, bits = tags.get(ExifTags.Base.SamplesPerPixel, 1), tags[ExifTags.Base.BitsPerSample][0]
        kind = {2: "signed integers", 3: "floats"}.get(tags.get(ExifTags.Base.SampleFormat, (1,))[0], "integers")
        return (
            f"it is a TIFF with {bands} band{'s' * (bands != 1)} of {bits}-bit {kind}. Save one band of up to 32 bits, "
            "or three of 8 or 16 bits"
        )
    return None


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or is_cut_by_pillow(image)


def is_cut_by_pillow(image: Any) -> bool:
    """Whether a file that is still open has 16 bits which Pillow would cut to 8. It keeps them for plain grey only."""
    if image.format not in ("TIFF", "PNG") or not (image.tile and image.fp):
        return False
    if image.format == "TIFF":
        return image.mode in ("RGB", "RGBA") and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return any(";16" in str(tile.args) for tile in image.tile)


def decode_deep(image: Any) -> np.ndarray:
    """H×W×C uint16 of a file that `is_cut_by_pillow`, as it is stored and not yet upright."""
    import imagecodecs  # Few data sets need it.

    image.fp.seek(0)
    decode: Any = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    # libpng remarks on harmless things, such as interlacing. Each thread adds and removes a filter of its own.
    remarks, silence = logging.getLogger("imagecodecs"), logging.Filter("nothing")
    remarks.addFilter(silence)
    try:
        pixels = np.atleast_3d(decode(image.fp.read()))
    except RuntimeError as error:
        raise ValueError(first_line(error)) from None
    finally:
        remarks.removeFilter(silence)
    if image.format == "TIFF":
        planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
        pixels = (np.moveaxis(pixels, 0, 2) if planar else pixels)[..., : len(image.mode)]
    return pixels


def default_range(values: np.ndarray) -> PixelRange:
    """Black and white for a deep image where `data.pixel_range` is not set."""
    if values.dtype.kind != "f":
        return 0, 65535
    return 0, 255 if (values > 1).any() else 1


def stretched(pixels: np.ndarray, pixel_range: PixelRange, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """H×W×C stored values, with `pixel_range` spread over all of `dtype`. Alpha keeps its own scale.

    A range that 8 bits cannot hold is not meant for an 8-bit image, which was converted before and stays as it is.
    """
    (black, white), top = pixel_range, np.iinfo(dtype).max
    if pixels.dtype == np.uint8 and (black < 0 or white > 255):
        black, white = 0, 255
    scaled = (pixels.astype(np.float32) - black) * (top / (white - black))
    if pixels.shape[2] % 2 == 0:
        scaled[..., -1] = pixels[..., -1] * (top / (1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max))
    return np.nan_to_num(scaled).clip(0, top).round().astype(dtype)
