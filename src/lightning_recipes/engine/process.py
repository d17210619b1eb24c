"""The process around a job: its signal handlers, the libraries' chatter, and their failures in the user's words."""

import errno
import logging
import re
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.system import REQUEUE_SIGNAL, open_file_limit

_handled: set[int] = set()

# Advice that does not apply to our loaders and modules, and notes that libraries leave for one another.
_NEEDLESS_WARNINGS = (
    r".*does not have many workers",
    r".*smaller than the logging interval",
    r".*resuming from a checkpoint that ended before the epoch ended",
    r".*module\(s\) in eval mode at the start of training",
    r".*it is recommended to use `Trainer\(devices=1, num_nodes=1\)`",
    r".*sampler has shuffling enabled",
    r".*available but not used",
    r".*`srun` command is available",
    r".*LeafSpec.* is deprecated",
    r".*Grad strides do not match bucket view strides",
    r".*This DataLoader will create \d+ worker processes",
    r".*Be aware that when using `ckpt_path`",
)

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE = {
    "shared memory": "The loader ran out of shared memory. Lower data.workers, or enlarge /dev/shm.",
    "more than 1 value per channel": "Batch norm needs more than one image per device. Raise data.batch_size.",
    "not used in producing": (
        "Some parameters take no part in the loss. Set trainer.strategy=ddp_find_unused_parameters_true."
    ),
}
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*\) (is killed|exited)|Pin memory thread exited")
# The second is how a worker's batch fails to arrive.
_OUT_OF_FILES = re.compile(r"Too many open files|received 0 items of ancdata")


@contextmanager
def signal_handler(signals: Iterable[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handles the signals within the block.

    Python takes signals in the main thread only, so elsewhere it does nothing.
    """
    in_main = threading.current_thread() is threading.main_thread()

    def handle(number: int, frame: Any) -> None:
        _handled.add(number)
        handler(number, frame)

    earlier = {number: signal.signal(number, handle) for number in signals if in_main}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def requeuing_after_save() -> Iterator[None]:
    """Passes submitit's warning signal to the handler that we displaced, once the run has saved and stopped."""
    _handled.clear()
    try:
        yield
    except Interrupted:
        if REQUEUE_SIGNAL and REQUEUE_SIGNAL in _handled and callable(signal.getsignal(REQUEUE_SIGNAL)):
            signal.raise_signal(REQUEUE_SIGNAL)
        raise


@contextmanager
def received_signals() -> Iterator[Callable[[], list[int]]]:
    """Gives another thread the signals so far, also while the main thread is blocked and runs no handler."""
    heard: list[int] = []

    def so_far() -> list[int]:
        with suppress(BlockingIOError):
            heard.extend(reader.recv(4096))
        return heard

    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        in_main = threading.current_thread() is threading.main_thread()
        earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False) if in_main else None
        try:
            yield so_far
        finally:
            if earlier is not None:
                signal.set_wakeup_fd(earlier)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Holds back Lightning's banners and tips. Its real warnings still show.

    The switches that a Trainer sets for the whole process are put back afterwards too.
    """
    strict, lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    autotune = torch.backends.cudnn.benchmark
    names = ("pytorch_lightning", "lightning_fabric")
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for pattern in _NEEDLESS_WARNINGS:
                warnings.filterwarnings("ignore", pattern)
            yield
    finally:
        if strict != torch.are_deterministic_algorithms_enabled():  # The setter is slow to import what it needs.
            torch.use_deterministic_algorithms(strict, warn_only=lenient)
        torch.backends.cudnn.benchmark = autotune
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turns a failure inside a library that the user can fix into a `RecipeError` that says how."""
    try:
        yield
    except Exception as error:
        if advice := _advice_on_workers(error):
            raise RecipeError(advice) from None
        if advice := _advice_on(error):
            raise RecipeError(advice) from error
        raise


def _advice_on_workers(error: BaseException | None) -> str | None:
    """Looks behind any error, ours included, since torch reports a dead worker from a signal handler."""
    while error:
        if _OUT_OF_FILES.search(str(error)):
            limit = f" of {open_file_limit():,}" if open_file_limit() else ""
            return (
                f"Too many open files: the process has reached its limit{limit}, and each loader worker holds about "
                "four. Lower data.workers, or raise the limit, as with `ulimit -n 8192`."
            )
        if isinstance(error, RuntimeError) and _DEAD_WORKER.match(str(error)):
            if "shared memory" in str(error):
                return _ADVICE["shared memory"]
            return (
                f"A loader worker died: {first_line(error).rstrip('. ')}. The system kills one when memory runs out: "
                "lower data.workers, or ask for more memory. With data.workers=0, a crash in decoding shows its cause."
            )
        error = error.__context__
    return None


def _advice_on(error: Exception) -> str | None:
    if isinstance(error, OSError):
        return f"Cannot write: {error.strerror}. Earlier checkpoints are intact." if error.errno in _NO_SPACE else None
    if not isinstance(error, MemoryError | RuntimeError | ValueError):
        return None
    for words, advice in _ADVICE.items():
        if words in str(error):
            return advice
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return (
            f"Out of memory: {first_line(error)[:200]}\nRaise trainer.accumulate_grad_batches, which keeps the batch "
            "and works on a resume too; or use more trainer.devices, trainer.precision=bf16, or a smaller "
            "data.batch_size or image size."
        )
    return None
