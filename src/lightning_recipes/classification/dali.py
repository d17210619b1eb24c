"""`data.backend=dali`: workers read each file and choose its crop, and one DALI graph decodes and resizes the batch.

The samples and their draws are the torch loader's. DALI's own readers would bring another order, their own
random state and their own padding. DALI is optional, so it is imported only where the graph is defined.
"""

import importlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.system import around_forks
from lightning_recipes.classification import batch_augment
from lightning_recipes.classification.augment import crop_size, random_box
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.decoding import encoded_bytes, with_image
from lightning_recipes.data.images import is_ready, orientation, read_image, read_input
from lightning_recipes.data.sampling import Batch, BatchIndices
from lightning_recipes.schema.spec import Box, InputSpec, visible_part

_FILTERS = {
    "nearest": "INTERP_NN",
    "bilinear": "INTERP_LINEAR",
    "bicubic": "INTERP_CUBIC",
    "lanczos": "INTERP_LANCZOS3",
}
_FILTER_REACH = 3  # Lanczos's, in pixels of the result.
_GEOMETRY = {
    "start": "INT32",  # The first corner of the part to decode.
    "shape": "INT32",  # Its extent.
    "roi_start": "FLOAT",  # Within that part, the corners of what is resized. Swapped columns mirror it.
    "roi_end": "FLOAT",
    "size": "FLOAT",  # What that is resized to.
    "canvas_start": "INT32",  # With `pad`, the result's first corner, which lies outside what was resized.
    "canvas": "INT32",  # The result's extent.
}
"""The graph's inputs beside the encoded image, with their types. Each is a row and then a column."""


def import_dali() -> Any:
    """Returns the module `nvidia.dali`, or raises an error that says how to install it."""
    try:
        return importlib.import_module("nvidia.dali")
    except ImportError as error:
        raise RecipeError(
            f"data.backend=dali needs NVIDIA DALI ({first_line(error)}). On Linux, install it with "
            "`pip install nvidia-dali-cuda120`, which is this package's `dali` extra. Or set data.backend=torch."
        ) from None


def _inputs(spec: InputSpec, cropped: bool) -> list[str]:
    is_used = {"start": cropped, "shape": cropped, "canvas_start": spec.resize == "pad", "canvas": spec.resize == "pad"}
    return [name for name in _GEOMETRY if is_used.get(name, True)]


def define(spec: InputSpec, batch_size: int, threads: int, gpu: int | None, cropped: bool = True) -> Any:
    """Defines DALI's pipeline. It holds no reader and draws nothing, so a resume needs no state of it.

    Before nvJPEG 13.2, a GPU can decode a part of a chroma-subsampled JPEG or upsample its chroma as Pillow does, but
    not both: DALI would turn to the CPU in silence. Training takes the first (`cropped`), scoring the second.
    """
    dali = import_dali()
    fn, types = dali.fn, dali.types
    pipeline = dali.Pipeline(batch_size=batch_size, num_threads=threads, device_id=gpu, prefetch_queue_depth=1)
    with pipeline:
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        given = {
            name: fn.external_source(name=name, dtype=getattr(types, _GEOMETRY[name]), ndim=1)
            for name in _inputs(spec, cropped)
        }
        decoding: dict[str, Any] = {
            "device": "cpu" if gpu is None else "mixed",
            "output_type": types.GRAY if spec.channels == 1 else types.RGB,
            "adjust_orientation": False,
            "jpeg_fancy_upsampling": gpu is None or not cropped,
        }
        if cropped:
            parts = fn.decoders.image_slice(
                encoded, start=given["start"], shape=given["shape"], axis_names="HW", **decoding
            )
        else:
            parts = fn.decoders.image(encoded, **decoding)
        images = fn.resize(
            parts,
            device="cpu" if gpu is None else "gpu",
            size=given["size"],
            roi_start=given["roi_start"],
            roi_end=given["roi_end"],
            interp_type=getattr(types, _FILTERS[spec.interpolation]),
            antialias=spec.interpolation != "nearest",
        )
        if spec.resize == "pad":
            canvas = {"start": given["canvas_start"], "shape": given["canvas"]}
            images = fn.slice(images, axis_names="HW", out_of_bounds_policy="pad", **canvas)
        pipeline.set_outputs(images)
    return pipeline


class Graph:
    """Works on one batch in the background, between `start` and `result`."""

    def __init__(self, spec: InputSpec, batch_size: int, threads: int, device: torch.device, cropped: bool) -> None:
        gpu = device.index or 0 if device.type == "cuda" else None
        self._pipeline, self._inputs = define(spec, batch_size, threads, gpu, cropped), _inputs(spec, cropped)
        self._pipeline.build()
        self.busy = False
        _graphs.add(self)

    def start(self, encoded: Sequence[np.ndarray], geometry: Mapping[str, Tensor]) -> None:
        self._pipeline.feed_input("encoded", list(encoded))
        for name in self._inputs:
            self._pipeline.feed_input(name, geometry[name].numpy())
        self._pipeline.schedule_run()
        self.busy = True

    def result(self) -> Tensor:
        """N×C×H×W uint8, channels last. It waits for DALI's stream, never for the one that trains.

        After a RuntimeError the graph cannot be used again.
        """
        self.busy = False
        (images,) = self._pipeline.share_outputs()
        batch = torch.from_dlpack(images.as_tensor())
        self._pipeline.release_outputs()
        return batch.permute(0, 3, 1, 2)


# A forked process must never free a graph: its destructor would wait for threads that a fork does not copy.
_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
_kept_in_children: list[Graph] = []
around_forks(lambda: _kept_in_children.extend(_graphs), _kept_in_children.clear)


class _Plans(batch_augment.UnfinishedSamples):
    """A set's samples before decoding: the encoded image, the geometry of its crop, and the other draws."""

    def sample(self, index: int, step: int) -> dict[str, Any]:
        samples = self.samples
        spec, augment = samples.spec, samples.augment and samples.augment_at(index, step)
        image, width, height = self._readable(index)
        assert spec.size is not None
        size = crop_size(spec, augment, samples.progress(step)) if augment else spec.size
        if augment and augment.shift is None:
            part, place = random_box(width, height, augment.min_crop_area, spec.resize), (0, 0, size[1], size[0])
            left, top, right, bottom = map(float, part)
            if spec.resize == "pad":
                place = visible_part(part[2] - part[0], part[3] - part[1], spec.uncropped(size))[1]
            if torch.rand(()).item() < augment.flip_chance:
                left, right, place = right, left, (size[1] - place[2], place[1], size[1] - place[0], place[3])
        else:
            (left, top, right, bottom), place = visible_part(width, height, spec.model_copy(update={"size": size}))
            across, down = (right - left) / (place[2] - place[0]), (bottom - top) / (place[3] - place[1])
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
                "size": np.array((place[3] - place[1], place[2] - place[0]), np.float32),
                "canvas_start": np.array((-place[1], -place[0]), np.int32),
                "canvas": np.array(size, np.int32),
            },
            "drawn": batch_augment.draw(size, spec, augment) if augment else {},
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
        self.samples = samples
        self._arguments = samples.spec, per_device, threads, device, samples.augment is not None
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
                yield batch_augment.finished(current, images, self.samples.spec)
            current = following
        if current is not None:
            yield batch_augment.finished(current, self._decoded(current), self.samples.spec)

    def _start(self, plan: Batch, encoded: list[np.ndarray]) -> None:
        self._graph = self._graph or Graph(*self._arguments)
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


def _files(plan: Batch) -> list[np.ndarray]:
    return np.split(plan["encoded"].numpy(), np.cumsum(plan["lengths"])[:-1])
