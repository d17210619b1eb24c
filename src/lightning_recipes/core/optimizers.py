"""The optimizers that torch and timm lack."""

from collections.abc import Callable
from typing import Any

import torch
from timm.optim import Lamb
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor
from torch.optim import Optimizer

from lightning_recipes.base.precision import fastest_precision, without_autocast

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients, which raise small singular values fastest.


class ClampedLamb(Lamb):
    """LAMB in which a tensor moves by `lr · min(‖w‖, max_weight_norm)`: the φ of You et al. (2020), which timm lacks.

    Without the bound a step grows with the weights, and so they can grow exponentially over a long run.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        max_weight_norm: float | None = 10.0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        always_adapt: bool = False,
    ) -> None:
        if max_weight_norm is not None and not max_weight_norm > 0:
            raise ValueError("max_weight_norm should be above 0.")
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            weight_decay,
            max_grad_norm=max_grad_norm,
            always_adapt=always_adapt,
        )
        self.defaults["max_weight_norm"] = max_weight_norm

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        starts = [
            (weight, weight.clone(), bound)
            for group in self.param_groups
            if (bound := group.get("max_weight_norm", self.defaults["max_weight_norm"]))
            and (group["weight_decay"] or group["always_adapt"])
            for weight in group["params"]
            if weight.grad is not None
        ]
        super().step()
        for weight, start, bound in starts:
            # timm's step is in proportion to the norm, so the part that is due to its excess is taken back.
            weight.lerp_(start, (1 - bound / start.norm()).clamp_(min=0))
        return loss


class NormalizedMuon(Optimizer):
    """The optimizer of Keller Jordan's airbench: Nesterov SGD, with Muon for convolutions.

    Before each step a convolution's filters are scaled to a mean squared norm of 1, and its update is orthogonalised.
    So the rate is relative to the weights, and needs no weight decay beside it. It suits a network from random weights
    with a norm after each convolution, and would rescale a pretrained one's.
    """

    def __init__(
        self, params: Any, lr: float = 0.24, momentum: float = 0.6, weight_decay: float = 0.0, ns_steps: int = 3
    ) -> None:
        if not (0 <= momentum < 1 and ns_steps >= 1):
            raise ValueError("momentum should be from 0 to below 1, and ns_steps at least 1.")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "ns_steps": ns_steps})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                gradient = weight.grad.add(weight, alpha=group["weight_decay"])
                velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(gradient)
                update = gradient.add_(velocity, alpha=group["momentum"])
                if weight.ndim == 4 and group["lr"]:
                    weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
                    update = _orthogonalized(update.flatten(1), group["ns_steps"]).view(weight.shape)
                weight.sub_(update, alpha=group["lr"])
        return loss


def _orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    dtype = torch.bfloat16 if fastest_precision(matrix.device.type) == "bf16-mixed" else matrix.dtype
    with without_autocast(matrix.device):
        return zeropower_via_newtonschulz(matrix, steps, [_QUINTIC], dtype=dtype)
