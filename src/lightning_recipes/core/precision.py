"""Number formats: which one a device runs fastest, loss scaling, and plain fp32 for scoring."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from pytorch_lightning.plugins import MixedPrecision, Precision


def fastest_precision(accelerator: str) -> str:
    """What `trainer.precision=auto` means here. Emulated bf16 is slower than fp32, so it does not count."""
    if accelerator == "cuda":
        return "bf16-mixed" if torch.cuda.get_device_capability()[0] >= 8 else "16-mixed"
    native = accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"


class SkipStep(Exception):
    """Raised in `on_before_optimizer_step` to leave the weights and the optimizer as they are."""


class _Skippable(Precision):
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with suppress(SkipStep):
            return super().optimizer_step(*args, **kwargs)


class _SkippableMixed(MixedPrecision, _Skippable):
    pass


class _FixedScaler(torch.amp.GradScaler):
    """Still skips a step that overflows, but never moves its scale."""

    def update(self, new_scale: Any = None) -> None:
        super().update(self._init_scale)


def precision_plugin(precision: str, accelerator: str, loss_scale: float | str) -> Precision:
    """Given as a plugin, since the Trainer's own flag turns fp16 into bf16 on a CPU."""
    if precision == "32-true":
        return _Skippable()
    if precision == "bf16-mixed":
        return _SkippableMixed("bf16-mixed", accelerator)
    if isinstance(loss_scale, str):
        return MixedPrecision("16-mixed", accelerator, torch.amp.GradScaler(accelerator))
    return MixedPrecision("16-mixed", accelerator, _FixedScaler(accelerator, init_scale=float(loss_scale)))


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """It adds nothing where autocast is off, which keeps a traced graph plain."""
    return torch.autocast(device.type, enabled=False) if is_mixed(device) else nullcontext()


def is_mixed(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


@contextmanager
def full_precision(device: torch.device, wanted: bool = True) -> Iterator[None]:
    if not wanted:
        yield
        return
    # By default cuDNN runs fp32 convolutions with a 10-bit mantissa.
    tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with without_autocast(device):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = tf32
