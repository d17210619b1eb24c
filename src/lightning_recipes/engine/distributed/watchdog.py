"""A thread on each rank that names the ranks it waits for, and ends the rank when the job cannot go on.

The main thread cannot do that: in a collective it sees neither signals nor, under NCCL, another rank's failure.
"""

import itertools
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from lightning_recipes.base import ranks
from lightning_recipes.base.errors import Interrupted, RecipeError, format_truncated
from lightning_recipes.base.system import STOP_SIGNALS
from lightning_recipes.engine.process import received_signals

GRACE_SECONDS = 8
"""The time that the other ranks get, after one fails, to notice and to mark the run failed."""
_LONG_WAIT_SECONDS = 30
_RUNNING, _DONE, _FAILED = "running", "done", "failed"


class _Heartbeats:
    """Each rank's status and count of collectives, exchanged through the process group's store."""

    def __init__(self) -> None:
        self.rank, count = ranks.rank(), ranks.world_size()
        job = ranks.run_on_rank_zero(secrets.token_hex)  # The store may outlive a job.
        self.keys = [f"heartbeats/{job}/{rank}" for rank in range(count)]
        self.store = ranks.new_store_client()
        self.interval = max(0.5, count / 100)
        self.statuses, self.positions = [_RUNNING] * count, [0] * count
        self.heard_at = [time.monotonic()] * count
        self.status, self.ended = _RUNNING, threading.Event()
        # A thread of its own, since the store blocks while the rank that serves it is stalled.
        self.thread = threading.Thread(target=self._exchange, daemon=True)
        self.thread.start()

    def end(self, status: str) -> None:
        self.status = status
        self.ended.set()
        self.thread.join(GRACE_SECONDS / 4)

    def _exchange(self) -> None:
        earlier = [b""] * len(self.keys)
        try:
            for beat in itertools.count():
                status = self.status
                self.store.set(self.keys[self.rank], f"{status} {ranks.collectives_entered()} {beat}")
                messages = self.store.multi_get(self.keys) if self.store.check(self.keys) else earlier
                for rank, message in enumerate(messages):
                    if message != earlier[rank]:
                        self.statuses[rank], position, _ = message.decode().split()
                        self.positions[rank], self.heard_at[rank] = int(position), time.monotonic()
                earlier = messages
                if status == _RUNNING:
                    self.ended.wait(self.interval)
                elif self.rank or status == _FAILED or _RUNNING not in self.statuses:
                    return
                else:  # Rank 0 serves the store, so it leaves last.
                    time.sleep(0.01)
        except dist.DistError:
            if self.statuses[0] == _RUNNING:
                self.statuses[0] = _FAILED

    def silent(self) -> list[int]:
        """Returns the ranks whose process has stopped answering.

        Without the store, all that is known is that its host has.
        """
        since = time.monotonic() - 6 * self.interval
        found = [rank for rank, at in enumerate(self.heard_at) if at < since and self.statuses[rank] == _RUNNING]
        return [0] if self.rank in found else found

    def late(self) -> list[int]:
        """Returns the ranks that the others wait for."""
        ahead = max(self.positions)
        return self.silent() or [rank for rank, position in enumerate(self.positions) if position < ahead]


@contextmanager
def watching(limit_minutes: float, give_up: Callable[[BaseException], None]) -> Iterator[None]:
    """Watches the ranks, which all enter it together.

    `give_up` is called in another thread, and must end the process.
    """
    beats = _Heartbeats()

    def watch() -> None:
        if (error := _reason_to_end(beats, signals, limit_minutes)) and not beats.ended.is_set():
            beats.end(_FAILED)
            give_up(error)

    with received_signals() as signals:
        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        status = _FAILED
        try:
            yield
            status = _DONE
        except Interrupted:  # All ranks stop together.
            status = _DONE
            raise
        finally:
            beats.end(status)
            thread.join()


def _reason_to_end(beats: _Heartbeats, signals: Callable[[], list[int]], limit_minutes: float) -> BaseException | None:
    """Blocks until there is one, or until this rank's work has ended."""
    limit, positions, waited, next_note = 60 * limit_minutes, list[int](), 0.0, 0.0
    while not beats.ended.wait(beats.interval):
        if signals().count(signal.SIGINT) > 1:
            beats.ended.wait(GRACE_SECONDS / 4)
            return Interrupted("Stopped without saving.")
        if _FAILED in beats.statuses:
            failed = beats.statuses.index(_FAILED)
            beats.ended.wait(GRACE_SECONDS)
            return RuntimeError(f"Rank {failed} failed, so rank {beats.rank} stops too.")
        if not (late := beats.late()) or positions != beats.positions:
            positions, waited, next_note = list(beats.positions), 0.0, min(_LONG_WAIT_SECONDS, limit / 2)
            continue
        waited += beats.interval  # Not by the clock, which runs on while a scheduler suspends the whole job.
        if beats.rank in late:
            continue
        names = f"rank{'s' * (len(late) > 1)} {format_truncated(late)}"
        if waited >= limit:
            return RecipeError(
                f"Gave up waiting for {names} after {waited:.0f} s. The checkpoints from before are kept. If its work "
                "can take that long, raise trainer.rank_timeout_minutes."
            )
        if waited >= _LONG_WAIT_SECONDS and beats.silent() and set(signals()) & set(STOP_SIGNALS):
            return Interrupted(f"Stopped without saving, since there is no answer from {names}.")
        if waited >= next_note and all(rank in late for rank in range(beats.rank)):
            next_note *= 2
            note = (
                f"Waiting for {names} for {waited:.0f} s. The limit is trainer.rank_timeout_minutes={limit_minutes:g}."
            )
            print(note, file=sys.stderr, flush=True)
    return None
