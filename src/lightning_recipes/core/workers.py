"""Worker processes: how many cores there are for them, and the life of a loader's."""

import os
import signal
import threading
from typing import Any


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def unchanged(batch: Any) -> Any:
    """For a DataLoader whose data set makes whole batches. Unlike a lambda, it can be sent to a worker."""
    return batch


def tie_to_trainer(worker: int) -> None:
    """Stop when the trainer says so or dies, and only then.

    Ctrl-C and schedulers signal the whole process group, and the step under way still needs its workers.
    """
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(trainer: int) -> None:
    while os.getppid() == trainer:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received and received.si_pid == trainer:
            break
    os._exit(0)
