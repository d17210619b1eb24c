"""The one path from a file to pixels, for training, scoring and prediction alike."""

import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.decoding import (
    decode_deep,
    default_range,
    encoded_bytes,
    is_cut_by_pillow,
    is_deep,
    jpeg_segments,
    stretched,
    with_image,
)
from lightning_recipes.data.listing import StoredImage
from lightning_recipes.schema.spec import Box, InputSpec, PixelRange, scoring_view, visible_part

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor

_MOST_RESIZED = 32
"""The largest resized image, counted in crops. Only a strip is larger."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ON_ITS_SIDE = (5, 6, 7, 8)
_CHROMA_REACH = 4
"""The rows below a pixel that can still affect its colour."""


def orientation(image: Image.Image) -> int:
    """The EXIF tag, where 1 is upright. A viewer ignores metadata that it cannot parse."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def header_orientation(image: Image.Image) -> int:
    if image.format == "PNG":  # Its reader would decode the whole file, to look for metadata at the end.
        header, image = image.info, Image.new("1", (1, 1))
        image.info = header
    return orientation(image)


def header_size(image: Image.Image) -> tuple[int, int]:
    """Returns the upright width and height, with no decoding."""
    is_turned = image.format != "TIFF" and header_orientation(image) in _ON_ITS_SIDE  # Pillow turns a TIFF's size.
    return image.size[::-1] if is_turned else image.size


def stored_values(image: Image.Image) -> np.ndarray:
    """Upright H×W×C at the file's own depth. C is 1 (grey) or 3 (RGB), and one more where there is alpha."""
    if is_cut_by_pillow(image):
        return _upright(decode_deep(image), header_orientation(image))
    image.load()
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * image.has_transparency_data
    return _upright(np.asarray(image if is_deep(image) else image.convert(mode)), orientation(image))


def _upright(pixels: np.ndarray, tag: int) -> np.ndarray:
    if tag in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down, across = (-1 if tag in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.atleast_3d(pixels)[::down, ::across].copy()


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _eight_bit(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    """`convert` clips 16-bit grey and floats in [0, 1] where it should scale them."""
    values = stored_values(image)
    pixels = stretched(values, pixel_range or default_range(values), np.uint8)
    if values.shape[2] == 1 and "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return to_pillow(pixels)


def as_shown(image: Image.Image, channels: int = 3, pixel_range: PixelRange | None = None) -> Image.Image:
    """The 8-bit picture that a viewer shows: upright, and over white where it is transparent."""
    if not pixel_range:
        image.load()
    if pixel_range or is_deep(image):
        image = _eight_bit(image, pixel_range)
    elif (turn := _TURNS.get(orientation(image))) is not None:
        # Not `exif_transpose`, which also rewrites the metadata and fails where a camera wrote that badly.
        image = image.transpose(turn)
        for key in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):  # Or it would be turned again.
            image.info.pop(key, None)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def read_image(
    source: ImageSource, channels: int = 3, name: str | None = None, pixel_range: PixelRange | None = None
) -> Image.Image:
    """Read a path, encoded bytes, a PIL image, an H×W or H×W×C array, or a C×H×W tensor.

    `pixel_range` gives the stored values that mean black and white. `name` is for messages.
    """
    if isinstance(source, StoredImage):
        source, name = source.source(), name or str(source)
    if isinstance(source, Tensor | np.ndarray):
        return as_shown(_from_array(as_array(source), pixel_range), channels)
    if isinstance(source, Image.Image):
        return as_shown(source, channels, pixel_range)
    if not isinstance(source, str | os.PathLike | bytes):
        raise RecipeError(f"An image is a path, a PIL image or an array, not a {type(source).__name__}.")
    file = source if isinstance(source, bytes) else Path(source).expanduser()
    return with_image(lambda image: as_shown(image, channels, pixel_range), file, name)


def read_input(source: ImageSource, spec: InputSpec, name: str | None = None) -> Image.Image:
    """`read_image` with a network's own channels and pixel range."""
    return read_image(source, spec.channels, name, spec.pixel_range)


def as_array(source: Tensor | np.ndarray) -> np.ndarray:
    """H×W×C, from that, H×W or a C×H×W tensor."""
    if isinstance(source, Tensor):
        source = (source.permute(1, 2, 0) if source.ndim == 3 else source).numpy(force=True)
    if not (source.ndim == 2 or (source.ndim == 3 and source.shape[2] <= 4)) or not source.size:
        raise RecipeError(f"An image array is H×W or H×W×C, and this one has shape {source.shape}.")
    return np.atleast_3d(source)


def _from_array(pixels: np.ndarray, pixel_range: PixelRange | None) -> Image.Image:
    if pixel_range:
        return to_pillow(stretched(pixels, pixel_range, np.uint8))
    if pixels.dtype == np.uint16:
        pixels = pixels / 65535
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise RecipeError(f"An image array holds uint8, uint16 or floats in [0, 1], not such {pixels.dtype}.")
    return to_pillow(pixels)


def to_tensor(image: Image.Image) -> Tensor:
    """C×H×W uint8, as a view of the decoder's channels-last layout."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def resampling(spec: InputSpec) -> Image.Resampling:
    return Image.Resampling[spec.interpolation.upper()]


def for_scoring(image: Image.Image, spec: InputSpec) -> Tensor:
    """The uint8 tensor that validation, testing and prediction see."""
    size, box = scoring_view(*image.size, spec)
    left, top, right, bottom = box
    if size[0] * size[1] <= _MOST_RESIZED * (right - left) * (bottom - top):
        return to_tensor(image.resize(size, resampling(spec)).crop(box))
    # The same pixels but for rounding, which is why other images keep to the way of timm and torchvision.
    part, (x, y, x_end, y_end) = visible_part(*image.size, spec)
    visible = image.resize((x_end - x, y_end - y), resampling(spec), part)
    return to_tensor(visible.crop((-x, -y, right - left - x, bottom - top - y)))


def resized_crop(
    source: ImageSource,
    choose: Callable[[int, int], Box],
    size: tuple[int, int],
    spec: InputSpec,
    name: str | None = None,
) -> Tensor:
    """A C×H×W uint8 crop of `size`. `choose` picks it from the upright width and height, before any decoding."""

    def from_file(image: Image.Image) -> np.ndarray:
        if image.format in ("JPEG", "MPO") and not spec.pixel_range:
            return _jpeg_crop(image, content, choose, size, spec.channels)
        return cut(as_shown(image, spec.channels, spec.pixel_range))

    def cut(whole: Image.Image) -> np.ndarray:
        return np.array(whole.crop(choose(*whole.size)))

    if is_ready(source, spec):
        assert isinstance(source, np.ndarray)
        left, top, right, bottom = choose(source.shape[1], source.shape[0])
        return _resized(source[top:bottom, left:right].copy(), size, spec)
    if isinstance(source, Path | bytes):
        content = encoded_bytes(source)
        return _resized(
            with_image(from_file, content, name or (None if content is source else str(source))), size, spec
        )
    return _resized(cut(read_input(source, spec, name)), size, spec)


def mirror(pixels: Tensor) -> Tensor:
    """Left to right. With a batch axis, torch has a fast kernel for channels last."""
    return pixels.permute(1, 2, 0).unsqueeze(0).permute(0, 3, 1, 2).flip(3)[0]


def is_ready(source: ImageSource, spec: InputSpec) -> bool:
    """Whether `read_input` would hand these pixels back as they are."""
    is_plain = isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (spec.channels,)
    return is_plain and not spec.pixel_range


def _jpeg_crop(
    image: Image.Image, content: bytes, choose: Callable[[int, int], Box], size: tuple[int, int], channels: int
) -> np.ndarray:
    turn = orientation(image)
    width, height = image.size[::-1] if turn in _ON_ITS_SIDE else image.size
    left, top, right, bottom = choose(width, height)
    # The decoder can skip detail by halves, and does so as far as the crop keeps the pixels that it needs.
    spare = min((bottom - top) // size[0], (right - left) // size[1])
    scale = next((scale for scale in (8, 4, 2) if scale <= spare), 1)
    if scale > 1:
        image.draft(None, (image.width // scale, image.height // scale))
    # A file with no end marker may be cut off, which only Pillow would say.
    elif turn == 1 and channels == 3 and image.mode in ("RGB", "L") and content.endswith(b"\xff\xd9"):
        with suppress(RuntimeError):
            return _top_rows(content, min(height, bottom + _CHROMA_REACH))[top:bottom, left:right].copy()
    shown = as_shown(image, channels)
    across, down = shown.width / width, shown.height / height
    return np.array(shown.crop((round(left * across), round(top * down), round(right * across), round(bottom * down))))


def _top_rows(jpeg: bytes, rows: int) -> np.ndarray:
    """The same pixels as Pillow's, but straight into an array, and no further down than is needed."""
    import imagecodecs  # Prediction does without it.

    shortened = bytearray(jpeg)
    for marker, part in jpeg_segments(jpeg):
        if marker in (0xC0, 0xC1):  # The frame header of a file that is stored from the top down.
            struct.pack_into(">H", shortened, part.start + 5, rows)
    return imagecodecs.jpeg8_decode(shortened, outcolorspace="RGB")


def _resized(pixels: np.ndarray, size: tuple[int, int], spec: InputSpec) -> Tensor:
    if spec.resize == "pad":
        return for_scoring(read_image(pixels, spec.channels), spec.uncropped(size))
    if spec.interpolation not in ("bilinear", "bicubic"):
        return to_tensor(read_image(pixels, spec.channels).resize(size[::-1], resampling(spec)))
    # Pillow's filters, vectorised. The batch axis comes first so that torch sees channels last and keeps it.
    batch = torch.from_numpy(np.atleast_3d(pixels)).unsqueeze(0).permute(0, 3, 1, 2)
    return functional.interpolate(batch, size, mode=spec.interpolation, antialias=True)[0]
