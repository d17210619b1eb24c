"""Failures inside libraries that the user can fix, in the user's words."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_recipes.base.errors import RecipeError, first_line

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_KNOWN = {
    "shared memory": "The loader ran out of shared memory. Lower data.workers, or enlarge /dev/shm.",
    "more than 1 value per channel": "Batch norm needs more than one image per device. Raise data.batch_size.",
    "not used in producing": (
        "Some parameters take no part in the loss. Set trainer.strategy=ddp_find_unused_parameters_true."
    ),
}
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*\) (is killed|exited)|Pin memory thread exited")


@contextmanager
def translate_errors() -> Iterator[None]:
    with _known_failures(), _dead_workers():
        yield


@contextmanager
def _dead_workers() -> Iterator[None]:
    """torch raises this from a signal handler, so it may lie behind any other error, one of ours included."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, RuntimeError) and _DEAD_WORKER.match(str(cause))):
            cause = cause.__context__
        if cause is None:
            raise
        if "shared memory" in str(cause):
            raise RecipeError(_KNOWN["shared memory"]) from None
        raise RecipeError(
            f"A loader worker died: {first_line(cause).rstrip('. ')}. The system kills one when memory runs out: lower "
            "data.workers, or ask for more memory. With data.workers=0, a crash in decoding shows its cause."
        ) from None


@contextmanager
def _known_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        raise RecipeError(f"Cannot write: {error.strerror}. Earlier checkpoints are intact.") from error
    except (MemoryError, RuntimeError, ValueError) as error:
        for words, meaning in _KNOWN.items():
            if words in str(error):
                raise RecipeError(meaning) from error
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        raise RecipeError(
            f"Out of memory: {first_line(error)[:200]}\nRaise trainer.accumulate_grad_batches, which keeps the batch "
            "and works on a resume too; or use more trainer.devices, trainer.precision=bf16, or a smaller "
            "data.batch_size or image size."
        ) from error
