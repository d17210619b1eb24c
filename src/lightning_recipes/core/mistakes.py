"""Warnings for two habits of Lightning's users that would go wrong in silence with one of our modules."""

from collections.abc import Mapping, Sequence
from inspect import unwrap
from typing import Any

from torch import Tensor

from lightning_recipes.base.console import warn
from lightning_recipes.schema.spec import InputSpec

_SCORING_HOOKS = {"on_validation_epoch_start", "on_validation_epoch_end", "on_test_epoch_start", "on_test_epoch_end"}


def warn_of_overrides(module: Any) -> None:
    """Warns of each override that switches off a part of the module that it subclasses.

    Lightning's own hooks are empty, so its users do not call `super()` in them. Ours do work.
    """
    kind = type(module)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("lightning_recipes.")]
    overridden = {name for base in ours for name in vars(base) if _owner(kind, name) not in ours}
    hooks = {name for name in overridden if name.startswith("on_") or name == "setup"}
    if "validation_step" in overridden:  # Its scores are its own.
        hooks -= _SCORING_HOOKS
    for name in sorted(hooks):
        code = getattr(unwrap(getattr(kind, name)), "__code__", None)
        if code and name not in code.co_names:  # The override never mentions the hook that it replaces.
            warn(f"{kind.__name__}.{name} does not call super().{name}(…), so our part of that hook is left out.")
    bypassing = " and ".join(f"`{name}`" for name in module.forward_misses if _owner(kind, name) in ours)
    if "forward" in overridden and bypassing:
        warn(f"{kind.__name__}.forward is not called by {bypassing}. Override that too, or change the network.")


def _owner(kind: type, name: str) -> type:
    """Returns the class from which `kind` gets an attribute."""
    return next(base for base in kind.__mro__ if name in vars(base))


def warn_of_foreign_batch(batch: Any, spec: InputSpec) -> None:
    """Warns if the user's loader prepares images otherwise than `load` and the commands will, by the spec."""
    images = batch.get("image") if isinstance(batch, Mapping) else batch[0] if isinstance(batch, Sequence) else batch
    if not (isinstance(images, Tensor) and images.ndim == 4 and not images.is_meta):
        return
    if images.is_floating_point() and min(spec.mean) > 0 and images.min() >= 0:
        warn(
            "The loader's images are floats with no negative value, so they do not look normalised. The module "
            "takes floats as they are, while `load`, `predict` and `export` normalise. Use PILToTensor() in place "
            f"of ToTensor(), or add Normalize({list(spec.mean)}, {list(spec.std)})."
        )
    if spec.size and (size := tuple(images.shape[2:])) != spec.size:
        warn(
            f"The loader's images are {size[0]}×{size[1]}, while `load`, `predict` and `export` will make them "
            f"{spec.size[0]}×{spec.size[1]}. To have the same, give the module spec={{'size': {size}}}."
        )
