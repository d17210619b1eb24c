"""All that differs between Linux, macOS and Windows: signals, process groups, limits, open files and the allocator."""

import ctypes
import multiprocessing
import os
import platform
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
"""Each makes a run save and stop."""
REQUEUE_SIGNAL = getattr(signal, "SIGUSR2", None)
"""submitit sends it ahead of the time limit. Its own handler then requeues the job, and exits."""
CHILD_SIGNALS = [signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else []

HAS_PROCESS_GROUPS = hasattr(os, "killpg")
CAN_REPLACE_OPEN_FILES = os.name == "posix"
"""On Windows a file that is open or mapped can be neither replaced nor removed."""

_ONE_READ_AT_A_TIME = threading.Lock()


# Processes


def kill_group(leader: int = 0) -> None:
    """Kills a process group, by default this process's own."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def tie_to_trainer(worker: int) -> None:
    """Has a loader worker stop when the trainer says so or dies, and only then.

    Ctrl-C and schedulers signal the whole process group, and the step under way still needs its workers.
    """
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_watch, args=(multiprocessing.parent_process(), os.getppid()), daemon=True).start()


def _watch(trainer: Any, parent: int) -> None:
    """The parent is the trainer, or a fork server. A forked worker's siblings keep `is_alive` true."""
    while trainer.is_alive() and os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received and received.si_pid == trainer.pid:
            break
    os._exit(0)


def around_forks(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Has this process call them on either side of each fork, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after)


def shell_word(text: str) -> str:
    """Quotes one word of a command that the user is to paste. Windows' cmd knows no single quotes."""
    return shlex.quote(text) if os.name == "posix" else subprocess.list2cmdline([text])


# Files


def open_file_limit() -> int | None:
    """Returns how many files this process may hold open, or None where there is no such limit."""
    try:
        import resource
    except ImportError:
        return None
    return limit if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0 else None


def open_descriptor(path: str) -> int:
    """Opens a file for `read_at`. Without the flag, Windows would translate its line ends."""
    return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))


def read_at(descriptor: int, size: int, start: int) -> bytes:
    """Reads from a position, so that threads and forked workers can share one descriptor."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, start)
    with _ONE_READ_AT_A_TIME:
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, size)


# Memory


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, where it would hand each back and fault it in again at the next step.

    It cannot be undone, so it is for processes of our own and never for a caller's.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, largest = -1, -3, 2**31 - 1
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, largest)
        libc.mallopt(mmap_threshold, 2**29)
