"""Messages between the ranks of a job. They travel on the host, so they never wait for a GPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_recipes.base import internals
from lightning_recipes.base.errors import RecipeError

T = TypeVar("T")

_host_groups: dict[Any, Any] = {}
"""The process group on the host, for each default group."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def open_host_group(timeout: timedelta = timedelta(hours=2)) -> None:
    """Every rank calls it. Under the user's own Trainer the first message does, and may wait for long indexing."""
    world = dist.group.WORLD
    _host_groups.clear()
    _host_groups[world] = world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timeout)


def _host_group() -> Any:
    if dist.group.WORLD not in _host_groups:
        open_host_group()
    return _host_groups[dist.group.WORLD]


def collectives_entered() -> int:
    """How many this rank has started, on the host and on the device. A rank that others wait for has started fewer."""
    return sum(internals.collectives_entered(group) for group in {*_host_groups, *_host_groups.values()})


def new_store_client() -> dist.Store:
    """A connection of its own to the store through which the ranks met."""
    return _host_group().get_group_store().clone()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_host_group())
    return values


def gather_counts(count: int) -> list[int]:
    """Gathers a number from each rank, in one message and without pickling."""
    if world_size() == 1:
        return [count]
    counts = torch.zeros(world_size(), dtype=torch.int64)
    counts[rank()] = count
    dist.all_reduce(counts, group=_host_group())
    return counts.tolist()


def any_rank(*flags: bool) -> list[bool]:
    """Returns whether some rank raised each flag. It is cheap enough for every step."""
    if world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(votes, group=_host_group())
    return votes.bool().tolist()


def run_on_rank_zero(work: Callable[[], T]) -> T:
    """Do the work on rank 0 alone. Every rank gets its result, or its `RecipeError`."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except RecipeError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, group=_host_group())
    if isinstance(outcome[0], RecipeError):
        raise outcome[0]
    return outcome[0]
