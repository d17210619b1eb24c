"""The head that comes with a run's starting weights, and how its outputs meet the data's classes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.imagenet import IMAGENET_CLASSES, as_synsets, synsets
from lightning_recipes.networks.architecture import Architecture, ClassNames
from lightning_recipes.networks.weights import Weights


@dataclass(frozen=True)
class StartingHead:
    """Published weights' head, or that of a file which is not one of our checkpoints."""

    source: str
    sizes: Collection[int] = ()
    """What its number of outputs may be. A bare file does not say which of its layers is the head."""
    names: Sequence[str] = ()
    is_named: bool = False
    """Whether the weights themselves give the `names`. Otherwise those are a guess, which the data must bear out."""
    multi_label: bool | None = None

    @classmethod
    def published(cls, architecture: Architecture, source: str) -> "StartingHead":
        if not (size := architecture.weights_classes):
            return cls(source)
        found = architecture.class_names()
        if size == IMAGENET_CLASSES and not _are_real(found):
            found = ClassNames(list(synsets()))
        return cls._of(source, {size}, found, _are_real(found))

    @classmethod
    def in_file(cls, weights: Weights, architecture: Architecture) -> "StartingHead":
        """A file that names no classes may have those of the hub model that `model.name` gives, or ImageNet's."""
        sizes = {len(tensor) for tensor in weights.tensors.values() if tensor.ndim}
        if _are_real(weights.classes):
            return cls._of(str(weights.path), sizes, weights.classes, is_named=True)
        guess = ClassNames(list(synsets())) if IMAGENET_CLASSES in sizes else weights.classes
        try:
            borrowed = architecture.class_names()
        except RecipeError:  # The file may be all that this machine has of the model.
            borrowed = None
        fits = borrowed and len(borrowed.names) in sizes and _are_real(borrowed)
        return cls._of(str(weights.path), sizes, borrowed if fits else guess, is_named=False)

    @classmethod
    def of_size(cls, source: str, size: int) -> "StartingHead":
        """A head with no names. One of 1,000 outputs may be ImageNet's."""
        return cls(source, {size}, list(synsets()) if size == IMAGENET_CLASSES else ())

    @classmethod
    def _of(cls, source: str, sizes: Collection[int], found: ClassNames | None, is_named: bool) -> "StartingHead":
        if not (found and len(found.names) in sizes):
            return cls(source, sizes)
        return cls(
            source, {len(found.names)} if is_named else sizes, as_synsets(found.names), is_named, found.multi_label
        )

    @property
    def is_imagenet(self) -> bool:
        return len(self.names) == IMAGENET_CLASSES and list(self.names) == list(synsets())

    def unknown(self, classes: Collection[str]) -> RecipeError:
        """The refusal to score classes that the head does not have."""
        if self.is_imagenet:
            fix = "Label the data by ImageNet synset, such as n01440764, or train on it first."
        elif self.is_named:
            lacking = sorted(set(classes) - set(self.names))
            fix = (
                f"It has {format_truncated(self.names)}, and not {format_truncated(lacking)}. Train on the data first."
            )
        else:
            fix = "Train on the data first."
        return RecipeError(
            f"The head of {self.source} does not know this data's classes, so its scores would be random. {fix}"
        )


def _are_real(found: ClassNames | None) -> bool:
    """transformers calls unnamed outputs LABEL_0 and so on, and we call them by their numbers."""
    return bool(found and any(name not in (f"LABEL_{at}", str(at)) for at, name in enumerate(found.names)))
