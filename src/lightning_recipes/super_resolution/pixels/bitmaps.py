"""Reading and writing images with their depth and alpha. In all else the rules are those of `data.images`."""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.data.decoding import default_range, stretched, with_image
from lightning_recipes.data.images import (
    ImageSource,
    as_array,
    as_shown,
    header_size,
    read_image,
    stored_values,
    to_pillow,
)
from lightning_recipes.schema.spec import PixelRange

SOFTWARE = "lightning-recipes"
"""Marks the images that we wrote, which `predict` may replace."""

_LOSSLESS = (".png", ".tif", ".tiff")
_SAVING: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 3},
    ".tif": {"compression": "tiff_adobe_deflate"},
    ".tiff": {"compression": "tiff_adobe_deflate"},
    ".webp": {"lossless": True},
    ".jpg": {"quality": 95, "subsampling": 0},
    ".jpeg": {"quality": 95, "subsampling": 0},
    ".bmp": {},
}


class Bitmap(NamedTuple):
    pixels: np.ndarray
    """Upright H×W×C, uint8 or uint16. C is 1 (grey) or 3 (RGB), and one more where there is alpha."""
    profile: bytes | None = None
    """The ICC profile, without which a wide-gamut photo looks dull."""


def upright_size(path: Path) -> tuple[int, int]:
    """Height and width, from the header alone."""
    return with_image(header_size, path)[::-1]


def read_bitmap(source: ImageSource, pixel_range: PixelRange | None = None) -> Bitmap:
    """Read a path, encoded bytes, a PIL image, an H×W or H×W×C array, or a C×H×W tensor.

    With `pixel_range`, those stored values are spread over all 16 bits, or all 8 of an 8-bit image.
    """
    if isinstance(source, Image.Image):
        return _from_pillow(source, pixel_range)
    if isinstance(source, str | os.PathLike | bytes):
        file = source if isinstance(source, bytes) else Path(source).expanduser()
        return with_image(lambda image: _from_pillow(image, pixel_range), file)
    read_image(source, pixel_range=pixel_range)  # Refuses what is no image.
    return Bitmap(_as_integers(as_array(source).copy(), pixel_range))


def _from_pillow(image: Image.Image, pixel_range: PixelRange | None) -> Bitmap:
    profile = None if image.mode in ("CMYK", "LAB", "F") else image.info.get("icc_profile")
    return Bitmap(_as_integers(stored_values(image), pixel_range), profile)


def _as_integers(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if pixel_range:
        return stretched(values, pixel_range, np.uint8 if values.dtype == np.uint8 else np.uint16)
    if values.dtype.kind == "f":
        return stretched(values, default_range(values), np.uint8)
    return values if values.dtype in (np.uint8, np.uint16) else values.clip(0, 65535).astype(np.uint16)


def split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    return (pixels, None) if pixels.shape[2] % 2 else (pixels[..., :-1], pixels[..., -1:])


def flattened(pixels: np.ndarray, channels: int) -> np.ndarray:
    """What training sees: over white where it is transparent, as grey or RGB, at its own depth."""
    if pixels.shape[2] == channels:
        return pixels
    if pixels.dtype == np.uint8:
        return np.atleast_3d(np.asarray(as_shown(to_pillow(pixels), channels)))
    color, alpha = split_alpha(pixels.astype(np.float32))
    if alpha is not None:
        color = 65535 + (color - 65535) * (alpha / 65535)
    if color.shape[2] > channels:
        color = color @ np.array([[0.299], [0.587], [0.114]], np.float32)
    return np.broadcast_to(color.round().astype(np.uint16), (*pixels.shape[:2], channels))


def check_writable(pixels: np.ndarray, target: Path) -> None:
    """Refuse a format that would lose the depth or the alpha of such pixels."""
    suffix = target.suffix.lower()
    if suffix not in _SAVING:
        raise RecipeError(f"Cannot write {target}: its name should end in one of {', '.join(_SAVING)}.")
    if pixels.dtype == np.uint16 and suffix not in _LOSSLESS:
        raise RecipeError(f"{target} cannot hold the 16 bits of its input. Name a .png or .tif file.")
    if split_alpha(pixels)[1] is not None and suffix not in (*_LOSSLESS, ".webp"):
        raise RecipeError(f"{target} cannot hold the transparency of its input. Name a .png, .tif or .webp file.")


def write_bitmap(bitmap: Bitmap, target: Path) -> None:
    (pixels, profile), suffix = bitmap, target.suffix.lower()
    check_writable(pixels, target)
    with atomic_file(target) as draft:
        try:
            if pixels.dtype == np.uint8:
                kind = Image.registered_extensions()[suffix]
                mark: dict[str, Any] = {"software": SOFTWARE} if kind == "TIFF" else {"exif": _mark()}
                to_pillow(pixels).save(draft, kind, icc_profile=profile, **mark, **_SAVING[suffix])
            else:
                draft.write_bytes(_encode_deep(np.ascontiguousarray(pixels), profile, suffix))
        except (ValueError, RuntimeError) as error:  # Such as a side that is too long for the format.
            raise OSError(first_line(error)) from None


def _mark() -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SOFTWARE
    return exif.tobytes()


def _encode_deep(pixels: np.ndarray, profile: bytes | None, suffix: str) -> bytes:
    color, alpha = split_alpha(pixels)
    if suffix != ".png":
        import tifffile  # imagecodecs cannot write a TIFF on Python 3.10.

        tifffile.imwrite(
            file := io.BytesIO(),
            pixels[..., 0] if pixels.shape[2] == 1 else pixels,
            photometric="rgb" if color.shape[2] == 3 else "minisblack",
            planarconfig="contig" if pixels.shape[2] > 1 else None,
            extrasamples=None if alpha is None else ["unassalpha"],
            compression="zlib",
            iccprofile=profile,
            software=SOFTWARE,
            metadata=None,
        )
        return file.getvalue()
    encoded = bytes(imagecodecs.png_encode(pixels, level=3))
    # The encoder takes no metadata. Its chunks belong after the header, which is 33 bytes long.
    chunks = [b"iCCP" + b"ICC\0\0" + zlib.compress(profile)] if profile else []
    chunks.append(b"eXIf" + _mark().removeprefix(b"Exif\0\0"))
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([encoded[:33], *framed, encoded[33:]])
