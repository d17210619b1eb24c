"""Every use of a private part of torch, torchvision, torchmetrics, Lightning or spandrel.

`tests/base/test_internals.py` fails when one of them changes. setup.cfg caps Lightning and spandrel. The other three
have no cap, so a part that they have changed gives a clear error. Ruff refuses private attributes anywhere else.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.metadata import version
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_recipes.base.errors import RecipeError, first_line

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from torchmetrics import Metric

F = TypeVar("F", bound=Callable[..., Any])

_TESTED = {"torch": "2.16", "torchvision": "0.29", "torchmetrics": "1.9"}


def _relies_on(library: str) -> Callable[[F], F]:
    """Words the failure of a function whose private part is gone, or takes other arguments."""

    def decorate(function: F) -> F:
        @wraps(function)
        def worded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (AttributeError, TypeError) as error:
                raise RecipeError(
                    f"{library} {version(library)} has changed a private part that we use: {first_line(error)}\n"
                    f"Install {library} {_TESTED[library]}, the newest that is tested, or a newer lightning-recipes."
                ) from error

        return cast(F, worded)

    return decorate


# torch


@_relies_on("torch")
def _of_torch(name: str) -> Any:
    return attrgetter(name)(torch)


BatchNorm = _of_torch("nn.modules.batchnorm._BatchNorm")
"""The base of every batch norm, the synchronised one included."""
NormBase = _of_torch("nn.modules.batchnorm._NormBase")
"""The base of batch and instance norms."""

# One kernel for a whole list of tensors.
copy_each_, multiply_each_, zero_each_ = map(_of_torch, ("_foreach_copy_", "_foreach_mul_", "_foreach_zero_"))


@_relies_on("torch")
def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not make the host wait, except for an Apple GPU: before torch 2.14 that has no kernel."""
    torch._assert_async(condition.cpu() if condition.is_mps else condition, message)


@_relies_on("torch")
def collectives_entered(group: Any) -> int:
    """How many collectives this rank has started in a process group."""
    return group._get_sequence_number_for_group()


@_relies_on("torch")
def compile_training_calls(network: nn.Module, **options: Any) -> None:
    """Compiles a network in place, but not its copies. A call without gradients runs eagerly."""

    attrgetter("_call_impl", "_compiled_call_impl")(network)  # Setting a part that is gone would raise nothing.

    def eager(*args: Any, **kwargs: Any) -> Any:
        return network._call_impl(*args, **kwargs)

    compiled = torch.compile(eager, **options)
    network._compiled_call_impl = lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager)(
        *args, **kwargs
    )


@_relies_on("torch")
def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


@_relies_on("torch")
def stored_values(tensor: Tensor) -> Tensor:
    """A view of a sparse tensor's entries, coalesced or not. A dense tensor is returned as it is."""
    return tensor._values() if tensor.is_sparse else tensor


@_relies_on("torch")
def any_not_finite(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """1.0 or 0.0 on the device, by the loss scaler's kernel: one call for all the tensors, with no result for each."""
    found, common, others = torch.zeros((), device=device), [], []
    largest = 512 if device.type == "cpu" else math.inf  # On a CPU that kernel is slow for each element.
    for tensor in tensors:
        if tensor.dtype is torch.float32 and not tensor.is_sparse and tensor.numel() <= largest:
            common.append(tensor)
        else:
            others.append(stored_values(tensor))
    if others:
        common.append(torch.stack(torch._foreach_norm(others)).float())
    if common:
        torch._amp_foreach_non_finite_check_and_unscale_(common, found, torch.ones((), device=device))
    return found


@_relies_on("torch")
def buffers_by_name(layer: nn.Module) -> dict[str, Any]:
    """The layer's own live table of buffers, which is several times as fast to read as its attributes."""
    return layer._buffers


@_relies_on("torch")
def keep_out_of_ddp(model: nn.Module, names: Sequence[str]) -> None:
    """DDP will neither broadcast these parameters nor average their gradients."""
    earlier = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*earlier, *names])


def skip_fused_step(optimizer: Optimizer, skip: Tensor) -> None:
    """A fused optimizer's steps change nothing while `skip`, a float on the device, is 1. Loss scalers work so."""
    optimizer.found_inf = skip  # type: ignore[attr-defined]


def unscales(optimizer: Optimizer) -> bool:
    """Whether the optimizer takes scaled gradients from a loss scaler, as a fused one does."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def share_loss_scaling(source: Optimizer, target: Optimizer) -> None:
    """Give `target` what a loss scaler has told `source` about this step."""
    vars(target).update({key: value for key, value in vars(source).items() if key in ("grad_scale", "found_inf")})


# torchvision


@_relies_on("torchvision")
def policy_draws(policy: nn.Module, image: Tensor) -> list[tuple[str, float]]:
    """The name and amount of each operation that AutoAugment or its kin draws. None is applied."""
    steps = []

    def note(image: Tensor, name: str, amount: float, **_: Any) -> Tensor:
        steps.append((name, amount))
        return image

    recorder: Any = copy.copy(policy)
    attrgetter("_apply_image_or_video_transform")(recorder)
    recorder._apply_image_or_video_transform = note
    recorder(image)
    return steps


# torchmetrics


@_relies_on("torchmetrics")
def reductions(metric: "Metric") -> dict[str, Any]:
    """Returns the function that combines the ranks' stacked values of each of a metric's states, or None."""
    return metric._reductions


# Lightning


def trainer_of(module: "LightningModule") -> "Trainer | None":
    """The public property raises where there is none."""
    return module._trainer


def next_step(trainer: "Trainer") -> int:
    """`trainer.global_step`, which is still 0 in a resumed run's `configure_optimizers` and `on_fit_start`."""
    return trainer._checkpoint_connector._loaded_checkpoint.get("global_step", trainer.global_step)


def is_accumulating(trainer: "Trainer") -> bool:
    """Whether the pass under way is followed by another before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def load_validation_data(trainer: "Trainer") -> None:
    """Fill `trainer.val_dataloaders` and `trainer.num_val_batches` before the first validation."""
    if trainer.val_dataloaders is None:
        trainer.fit_loop.epoch_loop.val_loop.setup_data()


def set_loop_position(checkpoint: dict[str, Any], steps_per_epoch: int, passes: int) -> None:
    """Derive the fit loop's counters from a checkpoint's step.

    The saved ones depend on the hook that saved them and on the accumulation, and Lightning's guesses about them
    can skip or repeat part of an epoch.
    """

    def counters(total: int, current: int, under_way: bool = False) -> dict[str, Any]:
        return {
            span: {"ready": done + under_way, "started": done + under_way, "processed": done, "completed": done}
            for span, done in (("total", total), ("current", current))
        }

    step = checkpoint["global_step"]
    epoch, into_epoch = divmod(step, steps_per_epoch)
    saved = checkpoint["loops"]["fit_loop"]
    checkpoint["loops"]["fit_loop"] = {key: value for key, value in saved.items() if "optim_progress" in key} | {
        "epoch_progress": counters(epoch, epoch, under_way=into_epoch > 0),
        "epoch_loop.batch_progress": counters(step * passes, into_epoch * passes) | {"is_last_batch": False},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
    }


def special_call(descriptor: Any) -> Any:
    """How spandrel calls a network whose `forward` is not from image to image, or None.

    Its public call is for inference alone.
    """
    call = descriptor._call_fn
    return None if call.__module__ == type(descriptor).__module__ else call
