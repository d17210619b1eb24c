"""Updates only some rows of a parameter, with PyTorch's own optimizers."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_recipes.base import internals
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.parallel import blocks_in_parallel
from lightning_recipes.reid.head.blocks import block_rows, put_rows, take_rows

# Each treats every element on its own, so it does not matter which rows a rank or a step has.
_ROW_WISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adadelta)


def require_row_wise(kind: Any) -> None:
    if kind not in _ROW_WISE:
        raise RecipeError(
            f"The optimizer {getattr(kind, '__name__', kind)} has no row-wise form, so it cannot train a sharded or "
            f"sampled head. Use one of torch's {', '.join(known.__name__ for known in _ROW_WISE)}; or set "
            "head.sharded=false."
        )


def gradient_values(parameter: Tensor) -> Tensor:
    """Returns a view of the gradient's entries: of a sparse one, each touched row once."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return internals.stored_values(parameter.grad)


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    for group in optimizer.param_groups:
        if any(member is parameter for member in group["params"]):
            return group
    raise RecipeError("The head's weight is not among the optimizer's parameters.")


def update_rows_only(optimizer: Optimizer, weight: Tensor) -> None:
    """Makes `optimizer.step` take a sparse gradient of `weight`, and leave all other rows and their state alone."""
    if group_of(optimizer, weight).get("momentum") and type(optimizer) is optim.SGD:
        # The fused kernel leaves a new buffer uninitialised when the loss scaler skips the step.
        state = optimizer.state[weight]
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = torch.zeros_like(weight)

    def before_step(stepping: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        # Lightning runs the backward pass in a closure, so that has to come first.
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        with torch.enable_grad():
            loss = closure() if closure else None
        if weight.grad is not None and weight.grad.is_sparse:
            _step_rows(stepping, weight)
        return args[:1], {"closure": lambda: loss}

    optimizer.register_step_pre_hook(before_step)


@torch.no_grad()
def _step_rows(optimizer: Optimizer, weight: Any) -> None:
    """Copies out a block of rows with their state, steps that as a parameter of its own, and copies it back."""
    values, rows = gradient_values(weight), weight.grad.indices()[0]
    weight.grad = None
    group, state = group_of(optimizer, weight), optimizer.state[weight]
    before = dict(state)  # Every block starts from the same counters, and in the first step from no state at all.
    size = block_rows(weight.device, weight.shape[1])

    def step(starts: range) -> None:
        twin = copy.copy(optimizer)  # A copy has the settings but none of the hooks.
        internals.share_loss_scaling(optimizer, twin)
        for start in starts:
            some = rows[start : start + size]
            block = take_rows(weight, some)
            block.grad = values[start : start + size]
            own = {key: take_rows(value, some) if value.ndim else value.clone() for key, value in before.items()}
            twin.param_groups, twin.state = [group | {"params": [block]}], defaultdict(dict, {block: own})
            twin.step()
            put_rows(weight, some, block)
            for key, value in own.items():
                if not value.ndim:
                    state[key] = value
                    continue
                if key not in state:
                    state[key] = torch.zeros_like(weight)
                put_rows(state[key], some, value)

    starts = range(0, len(rows), size)
    step(starts[:1])  # It makes any state that is new, which the threads would race to do.
    blocks_in_parallel(step, starts[1:], weight.device)
