"""`data.backend=dali`: workers read each file and choose its crop, and DALI decodes and resizes the batch.

The samples and their draws are the torch loader's. DALI's own readers would bring another order, their own
random state and their own padding.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.classification.augment import replay
from lightning_recipes.classification.augment.transforms import crop_size, random_box
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.crops import Box, is_ready
from lightning_recipes.data.decoding import encoded_bytes, with_image
from lightning_recipes.data.images import orientation, read_image, read_input
from lightning_recipes.data.sampling import Batch, BatchIndices, Samples
from lightning_recipes.schema.spec import scoring_view

if TYPE_CHECKING:
    from lightning_recipes.classification.dali.graph import Graph

_FILTER_REACH = 3  # Lanczos's, in pixels of the result.


def graph_class() -> "type[Graph]":
    try:
        from lightning_recipes.classification.dali.graph import Graph
    except ImportError as error:
        raise RecipeError(
            f"data.backend=dali needs NVIDIA DALI ({first_line(error)}). On Linux, install it with "
            "`pip install nvidia-dali-cuda120`, which is this package's `dali` extra. Or set data.backend=torch."
        ) from None
    return Graph


class _Plans(Samples):
    """A set's samples before decoding: the encoded image, the geometry of its crop, and the other draws."""

    def __init__(self, samples: ClassSamples) -> None:
        super().__init__(samples.name)
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        samples = self.samples
        spec, augment = samples.spec, samples.augment
        image, width, height = self._readable(index)
        assert spec.size is not None
        size = crop_size(spec, augment, samples.progress(step)) if augment else spec.size
        if augment and augment.shift is None:
            part = random_box(width, height, augment.min_crop_area)
            left, top, right, bottom = map(float, part)
            if torch.rand(()).item() < augment.flip:
                left, right = right, left
        else:
            (full_w, full_h), box = scoring_view(width, height, spec.model_copy(update={"size": size}))
            across, down = width / full_w, height / full_h
            left, top, right, bottom = box[0] * across, box[1] * down, box[2] * across, box[3] * down
            margin = math.ceil(_FILTER_REACH * max(1, across, down)) + 1
            part = _within(width, height, left - margin, top - margin, right + margin, bottom + margin)
            part = part if augment else (0, 0, width, height)  # Scoring decodes whole images.
        x, y, x_end, y_end = part
        is_pixels = isinstance(image, np.ndarray)
        return {
            "encoded": _as_pixmap(image[y:y_end, x:x_end]) if isinstance(image, np.ndarray) else image,
            "geometry": {
                "start": np.array((0, 0) if is_pixels else (y, x), np.int32),
                "shape": np.array((y_end - y, x_end - x), np.int32),
                "roi_start": np.array((top - y, left - x), np.float32),
                "roi_end": np.array((bottom - y, right - x), np.float32),
                "size": np.array(size, np.float32),
            },
            "drawn": replay.draw(size, spec, augment) if augment else {},
            "label": samples.label(index),
        }

    def _readable(self, index: int) -> tuple[bytes | np.ndarray, int, int]:
        """A JPEG that DALI decodes as Pillow does, or else Pillow's pixels; and the width and height."""
        files, spec = self.samples.files, self.samples.spec
        source, name = files.source(index), files.where(index)
        if isinstance(source, Path | bytes) and not spec.pixel_range:
            source = encoded_bytes(source)
            size = with_image(lambda image: image.size if _is_plain_jpeg(image) else None, source, name)
            # The end marker is missing from a cut-off file, whose crop DALI might still decode.
            if size and source.rstrip(b"\0").endswith(b"\xff\xd9"):
                return source, *size
        pixels = source if is_ready(source, spec) else np.asarray(read_input(source, spec, name))
        assert isinstance(pixels, np.ndarray)
        return pixels, pixels.shape[1], pixels.shape[0]

    def __getitem__(self, draw: BatchIndices) -> Batch:
        batch = super().__getitem__(draw)
        # As one tensor the files leave the worker through shared memory, and not through a pipe.
        joined = torch.frombuffer(bytearray().join(batch["encoded"]), dtype=torch.uint8)
        return batch | {"encoded": joined, "lengths": [len(part) for part in batch["encoded"]]}


def _is_plain_jpeg(image: Any) -> bool:
    if image.format != "JPEG" or image.mode not in ("RGB", "L"):
        return False
    stores_rgb = image.info.get("adobe_transform") == 0 or image.layer[0][0] == ord("R")
    return not stores_rgb and orientation(image) == 1


def _within(width: int, height: int, left: float, top: float, right: float, bottom: float) -> Box:
    return max(0, int(left)), max(0, int(top)), min(width, int(right)), min(height, int(bottom))


def _as_pixmap(pixels: np.ndarray) -> bytes:
    """PPM or PGM: pixels behind a short header, so that the one graph takes them too."""
    height, width, channels = np.atleast_3d(pixels).shape
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height) + pixels.tobytes()


class DaliLoader(DataLoader):
    """Yields the batches that the torch loader would, with `image` on the device. DALI works one batch ahead."""

    def __init__(
        self, samples: ClassSamples, per_device: int, threads: int, device: torch.device, **options: Any
    ) -> None:
        """`per_device` is the size of the largest batch, and `options` are a DataLoader's."""
        super().__init__(_Plans(samples), **options)
        self.samples, self._arguments = (
            samples,
            (samples.spec, per_device, threads, device, samples.augment is not None),
        )
        self._graph: Graph | None = None

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # Not a generator itself, so that the workers start when a DataLoader's would.
        return self._batches(super().__iter__())

    def _batches(self, plans: Iterator[Batch]) -> Iterator[Batch]:
        if self._graph and self._graph.busy:  # The last pass was cut short, by a batch limit or a sanity check.
            with suppress(RuntimeError):
                self._result()
        current = None
        for following in plans:
            images = None if current is None else self._decoded(current)
            self._start(following, _files(following))
            if current is not None and images is not None:
                yield self._finished(current, images)
            current = following
        if current is not None:
            yield self._finished(current, self._decoded(current))

    def _start(self, plan: Batch, encoded: list[np.ndarray]) -> None:
        self._graph = self._graph or graph_class()(*self._arguments)
        self._graph.start(encoded, plan["geometry"])

    def _result(self) -> Tensor:
        assert self._graph is not None
        try:
            return self._graph.result()
        except RuntimeError:
            self._graph = None
            raise

    def _decoded(self, plan: Batch) -> Tensor:
        with suppress(RuntimeError):
            return self._result()
        # DALI does not say which file failed. Pillow either names it or can read it after all.
        names = [self.samples.files.where(max(0, index)) for index in plan["index"].tolist()]
        channels = self.samples.spec.channels
        images = (read_image(data.tobytes(), channels, name) for data, name in zip(_files(plan), names, strict=True))
        self._start(plan, [np.frombuffer(_as_pixmap(np.asarray(image)), np.uint8) for image in images])
        return self._result()

    def _finished(self, plan: Batch, images: Tensor) -> Batch:
        if plan["drawn"]:
            images = replay.apply(images, plan["drawn"], self.samples.spec)
        return {"image": images, **{key: plan[key] for key in ("label", "index", "set")}}


def _files(plan: Batch) -> list[np.ndarray]:
    return np.split(plan["encoded"].numpy(), np.cumsum(plan["lengths"])[:-1])
