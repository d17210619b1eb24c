"""A trained embedding, ready to use."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.core.predictor import OnnxForm, Predictor, as_list, path_of
from lightning_recipes.core.writing import Journal, WriteJob, embedding_cells, output_folder
from lightning_recipes.data.images import ImageSource
from lightning_recipes.data.listing import FileList
from lightning_recipes.networks.probing import output_of
from lightning_recipes.reid.config import ReidentifierOptions, ScoringConfig
from lightning_recipes.reid.facts import ReidFacts, model_id_for
from lightning_recipes.reid.gallery import writing
from lightning_recipes.reid.gallery.gallery import IdentityGallery, Images, embedded, search
from lightning_recipes.reid.gallery.search import Embedding, Match
from lightning_recipes.reid.gallery.storage import Entries, Vectors
from lightning_recipes.reid.networks import embed
from lightning_recipes.reid.verification.calibration import CALIBRATING, read_calibration
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec


class Reidentifier(Predictor):
    """`forward` gives embeddings of length 1."""

    def __init__(
        self, network: nn.Module, spec: InputSpec, scoring: ScoringConfig, facts: ReidFacts | None = None
    ) -> None:
        super().__init__(network, spec)
        self.scoring, self.features = scoring, output_of(network, spec).shape[1]
        self.model_id = model_id_for(network, spec, scoring.flip, facts.model_id if facts else None)
        self._calibration = facts.calibration if facts else None

    def forward(self, images: Tensor) -> Tensor:
        return embed(self.network, self.normalize(images), self.scoring.flip)

    def onnx_form(self) -> OnnxForm:
        return OnnxForm("embeddings", {"model_id": self.model_id, "calibration": self._calibration})

    def plain_weights(self) -> dict[str, Tensor]:
        return {key.removeprefix("backbone."): tensor for key, tensor in super().plain_weights().items()}

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Embedding]:
        images = as_list(images)
        return [Embedding(path_of(i), vector.numpy()) for i, vector in zip(images, self.outputs(images), strict=True)]

    def match(
        self,
        queries: Images,
        gallery: str | os.PathLike[str] | IdentityGallery | Iterable[ImageSource],
        top_k: int = 10,
        false_accept: float | None = None,
    ) -> list[list[Match]]:
        """Each query's best matches in a saved gallery, in a folder or among images. A file never matches itself."""
        checked(ReidentifierOptions, {"top_k": top_k, "false_accept": false_accept})
        if isinstance(gallery, str | os.PathLike):
            return IdentityGallery.open(gallery, self).match(queries, top_k, false_accept)
        if isinstance(gallery, IdentityGallery):
            if (maker := gallery.model.model_id) != self.model_id:
                raise RecipeError(f"The gallery was made by {maker.contrast(self.model_id)}.")
            return gallery.match(queries, top_k, false_accept)
        images = as_list(gallery)
        paths, unknown = [str(path_of(image) or "") for image in images], [""] * len(images)
        entries = Entries(Vectors.of(embedded(self, images).numpy()), paths, unknown, unknown)
        return search(self, entries, queries, top_k, false_accept)

    def calibrate(self, scores: str | os.PathLike[str]) -> None:
        """Take thresholds from the set that `evaluate` scored into this JSON file, not from the run's validation."""
        self._calibration = read_calibration(absolute(scores))

    def threshold(self, false_accept: float, sizes: Sequence[int] | np.ndarray = (1,)) -> float:
        """The cosine that this share of strangers reach, in a gallery whose identities have so many images each.

        By default that is one image, as when two photos are compared.
        """
        checked(ReidentifierOptions, {"false_accept": false_accept})
        if (calibration := self._calibration) is None:
            raise RecipeError(
                "false_accept needs validation scores, and this model has none: it was saved by release 0.1 or "
                f"without a validation, or its weights come from elsewhere. {CALIBRATING}"
            )
        if calibration.model != self.model_id:
            raise RecipeError(
                f"The validation scores for false_accept are of {calibration.model.contrast(self.model_id)}. "
                + CALIBRATING
            )
        return calibration.threshold(false_accept, np.asarray(sizes))

    def write(self, files: FileList, output: Path, options: ReidentifierOptions, job: WriteJob | None = None) -> None:
        job = job or WriteJob(overwrite=True)
        if options.calibration and options.false_accept is None:
            raise RecipeError("calibration turns a rate into a threshold, so it needs false_accept=X.")
        if options.gallery is None:
            for key in sorted({"top_k", "false_accept"} & options.model_fields_set):
                raise RecipeError(f"{key} is for matches, so it needs gallery=DIR.")
            folder = output_folder(output, "a folder for embeddings.npy and paths.csv. For matches, add gallery=DIR")
            writing.enrol(self, files, folder, job, options.append)
            return
        if options.append:
            raise RecipeError("append adds to the gallery that `output` names, so it takes no gallery=DIR.")
        if output.suffix.lower() != ".csv":
            output = output_folder(output, "a .csv file or a folder") / "matches.csv"
        if options.calibration:
            self.calibrate(options.calibration)
        writing.write_matches(self, files, output, options, job)

    def journaled(self, files: Sequence[Path], target: Path, job: WriteJob) -> AbstractContextManager[Journal]:
        """For `write`: the files' embeddings, in a journal beside `target` that a stopped job continues from."""
        return self._journaled(files, target, ["embedding"], embedding_cells, job, self.scoring.flip)
