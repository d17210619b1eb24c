"""What a command tells its user. It bypasses `logging`, whose set-up belongs to the user's program."""

import errno
import io
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

_transcripts: list[list[str] | Path] = []
_SECONDS_BETWEEN_LINES = 30
_IN_ASCII = str.maketrans({"×": "x", "±": "+/-", "−": "-"})


class _SafeStream:
    """A text stream on which no write fails: not for a character that it lacks, nor once its reader has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        shown = printable(text) if encoding.lower().startswith("utf") else printable(text).translate(_IN_ASCII)
        with self._despite_errors():
            self._stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._despite_errors():
            self._stream.flush()

    @contextmanager
    def _despite_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # Or Python's last flush would fail the process.
                with suppress(OSError, ValueError), Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


def safe_stream(stream: Any) -> Any:
    """Wraps a stream so that no write to it fails."""
    return stream if isinstance(stream, _SafeStream) else _SafeStream(stream or io.StringIO())


@contextmanager
def safe_streams() -> Iterator[None]:
    """Within it, no `print` fails on a closed pipe or on a terminal's encoding."""
    with redirect_stdout(safe_stream(sys.stdout)), redirect_stderr(safe_stream(sys.stderr)):
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


def printable(text: str) -> str:
    """Writes out the bytes of a file name that are not UTF-8, as in `caf\\xe9`."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()


def _is_rank_zero() -> bool:
    """Until the process group exists, the launcher's variables tell: torchrun's, Lightning's or SLURM's."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def say(text: str) -> None:
    """Print on rank 0, above any progress bar, and copy to the open transcript."""
    if not _is_rank_zero():
        return
    with tqdm.external_write_mode():
        print(text, file=safe_stream(sys.stdout), flush=True)
    for sink in _transcripts:
        if isinstance(sink, list):
            sink.append(text)
        else:
            with suppress(OSError), sink.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(printable(text), file=file)


def warn(text: str) -> None:
    say(f"Warning: {text}")


@contextmanager
def transcript(sink: list[str] | Path) -> Iterator[None]:
    """Append all that is said to a list or a file. The work then goes on whatever becomes of the console."""
    _transcripts.append(sink)
    try:
        with safe_streams():
            yield
    finally:
        _transcripts.pop()


class _Lines(tqdm):
    """Progress for a log file: a plain line now and then and at the end, and no cursor codes."""

    def __init__(self, iterable: Any, **settings: Any) -> None:
        self._written = time.monotonic()
        self._has_last_line = settings.get("leave", True) and not settings.get("delay")
        settings |= {"ncols": 0, "leave": False, "position": 0, "delay": 0, "file": io.StringIO()}
        super().__init__(iterable, **settings)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and time.monotonic() - self._written > _SECONDS_BETWEEN_LINES:
            self._written = time.monotonic()
            print(self, file=safe_stream(sys.stderr), flush=True)
        return False

    def close(self) -> None:
        if not self.disable and self._has_last_line:
            print(self, file=safe_stream(sys.stderr), flush=True)
        super().close()


def progress(iterable: Any = None, *, disable: bool = False, **settings: Any) -> tqdm:
    """A progress bar on rank 0. Where the output is not a terminal, it writes plain lines at intervals."""
    settings["disable"] = disable or not _is_rank_zero()
    if safe_stream(sys.stderr).isatty() or "ipykernel" in sys.modules:
        return tqdm(iterable, mininterval=0.2, dynamic_ncols=True, **settings)
    return _Lines(iterable, **settings)


def text_table(rows: Iterable[Sequence[str]], align: Sequence[str] | None = None) -> str:
    """Cells in aligned columns. `align` has `left` or `right` for each."""
    from tabulate import tabulate  # Most commands print no table.

    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=align)


def format_score(score: float | None) -> str:
    return f"{score:,}" if isinstance(score, int) else f"{math.nan if score is None else score:.4f}"


def format_size(count: float) -> str:
    """Formats a count of bytes, as in `1.5 MB`."""
    unit, size = next(((unit, size) for unit, size in (("GB", 1e9), ("MB", 1e6)) if count >= size), ("kB", 1e3))
    return f"{count / size:,.1f} {unit}"
