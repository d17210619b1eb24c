"""A trained classifier, ready to use."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from pathlib import Path

import numpy as np
import torch
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor, nn

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.console import progress, say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.outputs import Outputs, csv_header
from lightning_recipes.base.text import format_cell, write_csv
from lightning_recipes.classification.confidence import Abstention, Calibration, Flagging, References
from lightning_recipes.classification.config import ClassifierOptions, ScoringConfig
from lightning_recipes.classification.heatmaps import framed, heatmap
from lightning_recipes.classification.imagenet import english_names
from lightning_recipes.classification.views import logits_over_views
from lightning_recipes.core.predictor import Batches, OnnxForm, Predictor, all_read, as_list, path_of
from lightning_recipes.core.writing import (
    TABLE,
    VECTORS,
    WriteJob,
    embedding_cells,
    holds_embeddings,
    output_folder,
    png_paths,
    protect_inputs,
    write_embeddings,
)
from lightning_recipes.data.images import ImageSource, read_input
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.table import joined
from lightning_recipes.networks.features import logits_and_features, unit_length
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec

_BATCH = 32
_OUR_COLUMN = re.compile(r"(label|score|description)(_\d+)?|score:.+|accepted|reason|distance|flagged")
_PICTURE_SIDE = 1024


@dataclass(frozen=True)
class Prediction:
    """A classifier's answer for one image."""

    path: Path | None
    """None for an image that was given in memory."""
    label: str
    """The likeliest class; or with tags, those that the image gets, joined by `|`."""
    score: float
    """The label's probability."""
    top: tuple[tuple[str, float], ...]
    """The `top_k` likeliest labels with their probabilities, `label` first; or every tag, likeliest first."""
    tags: tuple[str, ...] = ()
    """Those that the image gets, by name. A model with one label an image has none."""
    reason: str = ""
    """Why the model abstains, if it does: `unsure` or `unfamiliar`."""
    distance: float | None = None
    """The distance from the training images, where `false_reject` was given."""
    flagged: bool | None = None
    """Whether it may be of another class than `negative`, where `min_recall` was given."""

    @property
    def accepted(self) -> bool:
        """Whether the model gives an answer."""
        return not self.reason


class Classifier(Predictor):
    """`forward` gives logits, in the order of `classes`. The temperature is applied to them in `predict`."""

    multi_label = False
    calibration: Calibration | None = None
    references: References | None = None
    scoring = ScoringConfig()

    def __init__(self, network: nn.Module, spec: InputSpec, classes: Sequence[str]) -> None:
        super().__init__(network, spec)
        self.classes = list(classes)

    def forward(self, images: Tensor) -> Tensor:
        return logits_over_views(self.network, self.normalize(images), self.scoring)

    def logits_and_embeddings(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives, and the rows of `embed`. With one view of each image, one pass gives both."""
        logits, features = logits_and_features(self.network, self.normalize(images))
        if self.scoring.has_views or is_overridden("forward", self, Classifier):
            logits = self(images)
        return logits, unit_length(features.float())

    def _embeddings(self, images: Tensor) -> Tensor:
        return self.logits_and_embeddings(images)[1]

    def onnx_form(self) -> OnnxForm:
        calibration = self.calibration
        metadata = {
            "classes": self.classes,
            "multi_label": self.multi_label or None,
            "temperature": calibration and calibration.temperature,
            "calibration": calibration and calibration.model_dump(mode="json"),
            "references": self.references and self.references.model_dump(mode="json"),
        }
        form = OnnxForm("logits", metadata)
        return replace(form, further_outputs=("embeddings",), traced=_WithEmbeddings(self)) if self.references else form

    def embed(self, images: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """A float32 row of length 1 for each image: the direction of what the last linear layer takes."""
        batches = list(all_read(self._batches(as_list(images), _BATCH, self._embeddings)))
        return torch.cat(batches).numpy() if batches else np.zeros((0, 0), np.float32)

    def heatmap(self, image: ImageSource, label: str | None = None) -> np.ndarray:
        """Returns what speaks for a class or tag, by default the likeliest, as an H×W map over the whole image.

        Its peak is 1, and what the network did not see is 0.
        """
        label = self.predict(image)[0].top[0][0] if label is None else label
        if label not in self.classes:
            raise RecipeError(f"{label} is not among the model's classes: {format_truncated(self.classes, 10)}.")
        whole, output = read_input(image, self.spec), self.classes.index(label)
        return heatmap(self.network, self.normalize, self.spec, whole, output, self.multi_label)

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = 1,
        *,
        min_precision: float | None = None,
        false_reject: float | None = None,
        min_recall: float | None = None,
        negative: str | None = None,
    ) -> list[Prediction]:
        """Classifies one image or several. The options are those of the `predict` command."""
        given = {"top_k": top_k, "min_precision": min_precision, "false_reject": false_reject}
        options = checked(ClassifierOptions, given | {"min_recall": min_recall, "negative": negative})
        images, rule = as_list(images), self._abstention(options)
        flagging = Flagging.of(options, self.calibration, self.classes)
        batches = (
            (logits[None] for logits in self.outputs(images))
            if rule.farthest is None
            else all_read(self._with_distances(images, _BATCH))
        )
        found = (each for results in batches for each in self._judged(results, options.top_k, rule, flagging))
        return [replace(each, path=path_of(image)) for image, each in zip(images, found, strict=True)]

    def _abstention(self, options: ClassifierOptions) -> Abstention:
        if self.multi_label and options.top_k != 1:
            warn("top_k has no effect on a model of tags, which gives the probability of each.")
        return Abstention.of(options, self.calibration, self.references)

    def _with_distances(self, images: Iterable[ImageSource], size: int) -> Batches:
        """The logits, with the distance from the training images as one more column."""
        assert self.references is not None
        distances = self.references.measure(self.device)

        def run(pixels: Tensor) -> Tensor:
            logits, embeddings = self.logits_and_embeddings(pixels)
            return torch.cat([logits, distances(embeddings)[:, None]], 1)

        if not is_overridden("outputs", self, Predictor):
            yield from self._batches(images, size, run)
            return
        first, second = tee(images)
        passes = zip(self._batches(first, size, run), self._output_batches(second, size), strict=True)
        for (results, problems), (logits, _) in passes:
            yield torch.cat([logits, results[:, -1:]], 1) if len(results) else results, problems

    def _judged(self, results: Tensor, top_k: int, rule: Abstention, flagging: Flagging | None) -> Iterator[Prediction]:
        """A batch's predictions, without their paths."""
        logits, distances = results, [None] * len(results)
        if rule.farthest is not None:
            logits, distances = results[:, :-1], results[:, -1].tolist()
        calibration = self.calibration or Calibration()
        # Ranked by logit: far down the list, probabilities round to the same number.
        positions = logits.topk(len(self.classes) if self.multi_label else min(top_k, len(self.classes))).indices
        chances = calibration.probabilities(logits, self.multi_label).gather(1, positions)
        flags = flagging.flags(calibration.probabilities(logits.double(), self.multi_label)) if flagging else None
        for row, distance in enumerate(distances):
            top = tuple(zip((self.classes[at] for at in positions[row].tolist()), chances[row].tolist(), strict=True))
            (label, score), tags = top[0], tuple[str, ...]()
            if self.multi_label:
                given, of_set = calibration.tags(logits[row, None])
                tags = tuple(sorted(self.classes[at] for at in given[0].nonzero()[:, 0].tolist()))
                label, score = joined(tags), of_set.item()
            yield Prediction(
                None, label, score, top, tags, rule.reason(score, distance), distance, flags[row] if flags else None
            )

    def write(self, files: FileList, output: Path, options: ClassifierOptions, job: WriteJob | None = None) -> None:
        job = job or WriteJob(overwrite=True)
        if options.embeddings:
            self._write_embeddings(files, output, options, job)
            return
        if output.suffix.lower() != ".csv":
            raise RecipeError(f"output={output} should name a .csv file.")
        outputs = Outputs([output], _holds_predictions, "a table of predictions", job.overwrite)
        rule, english = self._abstention(options), english_names(self.classes)
        flagging = Flagging.of(options, self.calibration, self.classes)
        write_heatmaps = options.heatmaps and self._heatmap_writer(files, Path(options.heatmaps), job)
        for line in (*rule.lines(), *([flagging.line()] if flagging else ())):
            say(line)

        def rows(results: Tensor) -> Iterator[list[str]]:
            return (list(self._cells(found, english, rule).values()) for found in judged(results))

        judged = partial(self._judged, top_k=options.top_k, rule=rule, flagging=flagging)
        [example] = judged(torch.zeros(1, len(self.classes) + (rule.farthest is not None)))
        header = list(self._cells(example, english, rule))
        settings = self.classes, self.calibration, rule, self.scoring, flagging
        batches = None if rule.farthest is None else self._with_distances
        with self._journaled(files, output, header, rows, job, settings, batches) as journal:
            with outputs.writing():
                write_csv(output, ["path", *header], ([files[at], *journal.cells(at)] for at in journal.finished()))
            if rule:
                reasons = Counter(journal.cells(at)[header.index("reason")] for at in journal.finished())
                counts = (f"{reasons[reason]:,} {reason or 'accepted'}" for reason in sorted({"", *reasons}))
                say(f"Of the images, {', '.join(counts)}.")
            if flagging:
                say(f"{sum(journal.cells(at)[-1] == 'true' for at in journal.finished()):,} image(s) are flagged.")
            if write_heatmaps:
                for at in progress(journal.finished().tolist(), desc="Heat maps", unit="image", delay=2):
                    write_heatmaps(at, None if self.multi_label else journal.cells(at)[0])

    def _heatmap_writer(self, files: FileList, folder: Path, job: WriteJob) -> Callable[[int, str | None], None]:
        """Checks all that could fail. The function that it returns writes the two files of one input."""
        self.heatmap(self.spec.example()[0], self.classes[0])
        if folder.is_file():
            raise RecipeError(f"heatmaps={folder} should name a folder.")
        if job.source and folder.resolve().is_relative_to(job.source.resolve()):
            raise RecipeError(f"heatmaps={folder} is in the folder of the input, where maps would pass for photos.")
        pictures = png_paths(files, folder)
        protect_inputs(files, pictures, folder, "heatmaps")
        maps = [picture.with_suffix(".npy") for picture in pictures]
        outputs = Outputs([*pictures, *maps], None, "a heat map from predict", job.overwrite)

        def write(at: int, label: str | None) -> None:
            heat = self.heatmap(files[at], label)
            with outputs.writing(pictures[at], maps[at]):
                with atomic_file(pictures[at]) as draft:
                    framed(read_input(files[at], self.spec), self.spec, _PICTURE_SIDE, heat).save(draft, "PNG")
                with atomic_file(maps[at]) as draft, draft.open("wb") as file:
                    np.save(file, heat)

        return write

    def _cells(self, found: Prediction, english: dict[str, str], rule: Abstention) -> dict[str, str]:
        """One row of the table, by column."""
        cells: dict[str, object] = {"label": found.label, "score": found.score}
        if self.multi_label:
            chances = dict(found.top)
            cells |= {f"score:{tag}": chances[tag] for tag in self.classes}
        for rank, (label, score) in enumerate(() if self.multi_label else found.top, 1):
            guess = {"label": label, "score": score} | ({"description": english[label]} if english else {})
            cells |= {name if rank == 1 else f"{name}_{rank}": cell for name, cell in guess.items()}
        if rule:
            cells |= {"accepted": found.accepted, "reason": found.reason}
        cells |= {"distance": found.distance, "flagged": found.flagged}
        return {name: format_cell(value) for name, value in cells.items() if value is not None}

    def _write_embeddings(self, files: FileList, output: Path, options: ClassifierOptions, job: WriteJob) -> None:
        for key in options.model_dump(exclude_defaults=True).keys() - {"embeddings"}:
            warn(f"{key} has no effect with embeddings=true.")
        folder = output_folder(output, f"a folder for {VECTORS} and {TABLE}")
        targets, batches = [folder / VECTORS, folder / TABLE], partial(self._batches, run=self._embeddings)
        outputs = Outputs(targets, lambda _: holds_embeddings(folder), "part of earlier embeddings", job.overwrite)
        journaled = self._journaled(files, targets[0], ["embedding"], embedding_cells, job, batches=batches)
        with journaled as journal, outputs.writing():
            read = journal.finished()
            shape = len(read), len(journal.vector(read[0])) if len(read) else 0
            write_embeddings(folder, shape, map(journal.vector, read), {"path": (files[at] for at in read)})


class _WithEmbeddings(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier, self.training = classifier, classifier.training

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier.logits_and_embeddings(images)


def _holds_predictions(path: Path) -> bool:
    """A column that someone has added makes the table theirs."""
    header = next(csv.reader([",".join(csv_header(path))]))  # A tag's name may be quoted.
    return header[:3] == ["path", "label", "score"] and all(map(_OUR_COLUMN.fullmatch, header[1:]))
