"""The base of what `load` returns."""

import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.overrides import is_overridden
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_recipes.base.console import progress, say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.workers import in_workers
from lightning_recipes.core.writing import Journal, WriteJob, journal_for
from lightning_recipes.data.images import ImageSource, for_scoring, read_input
from lightning_recipes.data.listing import FileList
from lightning_recipes.networks.checkpoints import checksum
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.schema.spec import InputSpec

_ADDRESS = re.compile(rb" at 0x[0-9a-f]+")

Batches = Iterator[tuple[Tensor, list[str]]]
"""The outputs of each batch's readable images, and for each of its images what is wrong with it, or no text."""


@dataclass(frozen=True)
class OnnxForm:
    """The settings with which `export` traces a predictor's `forward`."""

    output: str
    """The output's name."""
    metadata: dict[str, Any]
    """The file's metadata, as JSON data by key."""
    tolerance: float = 1e-3
    """The distance by which onnxruntime's outputs may differ from PyTorch's, as a share of their norm."""
    finish: Callable[[Any], None] | None = None
    """Changes the traced `onnx_ir.Model` in place."""
    further_outputs: tuple[str, ...] = ()
    """The names of the outputs after the first."""
    traced: nn.Module | None = None
    """A module that returns all the outputs, where there are several. It is traced in the predictor's place."""


class Predictor(nn.Module, ABC):
    """A network with its preprocessing. `forward` takes N×C×H×W pixels: integers, or floats in [0, 1]."""

    workers = 0
    """The number of processes that decode the images. The `predict` command sets it from `data.workers`."""

    def __init__(self, network: nn.Module, spec: InputSpec) -> None:
        super().__init__()
        self.network, self.spec = network, spec
        self.normalize = choose_memory_format(network, spec)

    @property
    def device(self) -> torch.device:
        return self.normalize.scale.device

    @abstractmethod
    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Any]:
        """Returns one record per image, in order. An image is a path, a PIL image or an array."""

    @abstractmethod
    def write(self, files: FileList, output: Path, options: Any) -> None:
        """Writes the results of the `predict` command. `options` is the task's `predict_options_type`."""

    def onnx_form(self) -> OnnxForm:
        return OnnxForm("outputs", {})

    def plain_weights(self) -> dict[str, Tensor]:
        """Returns the weights under the keys of the library's network that this one was built from."""
        return self.network.state_dict()

    def outputs(self, images: Iterable[ImageSource], batch_size: int = 32) -> Iterator[Tensor]:
        """Yields each image's output on the CPU, from the same pixels that validation scores."""
        for results in all_read(self._batches(images, batch_size)):
            yield from results

    def _batches(
        self, images: Iterable[ImageSource], size: int, run: Callable[[Tensor], Tensor] | None = None
    ) -> Batches:
        """Yields the outputs a batch at a time. `run` takes the place of `forward`."""
        on_gpu, chunks = self.device.type == "cuda", _chunks(images, size)
        for pixels, problems in in_workers(partial(_decoded, self.spec), chunks, self.workers, on_gpu):
            with torch.no_grad(), full_precision(self.device):
                results = (run or self)(pixels.to(self.device, non_blocking=on_gpu)).cpu() if len(pixels) else pixels
            yield results, problems

    def _output_batches(self, images: Iterable[ImageSource], size: int) -> Batches:
        """Yields what `outputs` gives, a batch at a time, also where a subclass overrides it."""
        if not is_overridden("outputs", self, Predictor):
            yield from self._batches(images, size)
            return
        # It is given a batch at a time, with which workers could do nothing.
        workers, self.workers = self.workers, 0
        try:
            for chunk in _chunks(images, size):
                try:
                    results, problems = list(self.outputs(chunk)), [""] * len(chunk)
                except RecipeError:
                    problems = _decoded(self.spec, chunk)[1]
                    results = list(self.outputs([i for i, bad in zip(chunk, problems, strict=True) if not bad]))
                yield torch.stack(results) if results else torch.empty(0), problems
        finally:
            self.workers = workers

    @contextmanager
    def _journaled(
        self,
        files: Sequence[Path],
        target: Path,
        header: Sequence[str],
        rows: Callable[[Tensor], Iterable[Sequence[str]]],
        job: WriteJob,
        settings: object = None,
        batches: Callable[[Iterable[ImageSource], int], Batches] | None = None,
    ) -> Iterator[Journal]:
        """Yields a journal with each readable file's cells, which `rows` makes of a batch's outputs.

        `settings` is whatever changes those beside the weights, the layers and the input. `batches` takes the place
        of `outputs`.
        """
        batches = batches or self._output_batches
        # The output for a test picture shows a change in the network's code. bf16 forgives most rounding.
        picture = torch.rand(self.spec.example().shape, generator=torch.Generator().manual_seed(0)).mul(255).byte()
        with torch.no_grad(), full_precision(self.device):
            output = self(picture.to(self.device)).bfloat16().tolist()
        described = ascii((type(self).__name__, self.network, self.spec, header, settings, output)).encode()
        model = zlib.crc32(_ADDRESS.sub(b"", described), checksum(self.state_dict()))
        with journal_for(target, files, header, model, job) as journal:
            pending = journal.pending().tolist()
            if kept := len(files) - len(pending):
                say(f"Continuing after the {kept:,} image(s) that an earlier run finished.")
            positions = iter(pending)
            with progress(desc="Predicting", total=len(pending), unit="image", delay=2) as bar:
                for results, problems in batches((files[at] for at in pending), job.batch_size):
                    cells = iter(rows(results) if len(results) else ())
                    batch = dict(zip(islice(positions, len(problems)), problems, strict=True))
                    for position in (position for position, problem in batch.items() if not problem):
                        journal.add(position, next(cells))
                    job.leave_out({files[position]: problem for position, problem in batch.items() if problem})
                    bar.update(len(problems))
            job.require_some(len(journal.finished()))
            yield journal


def all_read(batches: Batches) -> Iterator[Tensor]:
    """Yields each batch's outputs, up to an image that cannot be read."""
    for results, problems in batches:
        for problem in filter(None, problems):
            raise RecipeError(problem)
        yield results


def _chunks(images: Iterable[ImageSource], size: int) -> Iterator[list[ImageSource]]:
    remaining = iter(images)
    return iter(lambda: list(islice(remaining, size)), [])


def _decoded(spec: InputSpec, images: Sequence[ImageSource]) -> tuple[Tensor, list[str]]:
    pixels, problems = [], []
    for image in images:
        try:
            pixels.append(for_scoring(read_input(image, spec), spec).permute(1, 2, 0))
            problems.append("")
        except RecipeError as error:
            problems.append(str(error))
    # Decoders write channels last and networks read it fastest, so the pixels are never transposed.
    return default_collate(pixels).permute(0, 3, 1, 2) if pixels else torch.empty(0), problems


def as_list(images: ImageSource | Iterable[ImageSource]) -> list[ImageSource]:
    """Returns one image as a list of one, and an array with a batch axis as a list of its images."""
    if isinstance(images, np.ndarray | Tensor):
        return list(images) if images.ndim == 4 else [images]
    return [images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else list(images)


def path_of(image: ImageSource) -> Path | None:
    return Path(image) if isinstance(image, str | os.PathLike) else None
