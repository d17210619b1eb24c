"""Gives our own modules an `os` and a `signal` with only what Windows has, and refuses them POSIX's modules.

Other libraries keep the real ones, since they go by the platform's name.
"""

import builtins
import os
import signal
from types import SimpleNamespace

POSIX_MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "posix", "pty", "tty"}
POSIX_CALLS = (
    *("fork", "register_at_fork", "killpg", "setsid", "getpgid", "setpgid", "getuid", "geteuid", "uname", "nice"),
    *("sched_", "pread", "pwrite", "posix_", "fdatasync", "statvfs", "sysconf", "mkfifo", "fchmod", "chown", "wait3"),
    *("O_NOFOLLOW", "O_DIRECTORY", "O_CLOEXEC", "O_NONBLOCK", "pthread_", "sigwait", "sigtimedwait", "alarm", "pause"),
)
WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}


def narrowed(module, **changes):
    def exists(name):
        return name in WINDOWS_SIGNALS or not name.startswith(("SIG", *POSIX_CALLS))

    return SimpleNamespace(**{name: value for name, value in vars(module).items() if exists(name)} | changes)


def importing(name, scope=None, *rest, real=builtins.__import__, **more):
    if not (scope or {}).get("__name__", "").startswith("lightning_recipes"):
        return real(name, scope, *rest, **more)
    if name in POSIX_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}")
    return STAND_INS.get(name) or real(name, scope, *rest, **more)


STAND_INS = {"os": narrowed(os, name="nt"), "signal": narrowed(signal)}
builtins.__import__ = importing
