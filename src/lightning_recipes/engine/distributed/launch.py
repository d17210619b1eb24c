"""Runs a function on every rank of a job.

Lightning would start ranks by running the user's command line again, which repeats a whole sweep and cannot
work from a notebook. So the caller's process starts them, watches them and hands back rank 0's result.
"""

import atexit
import ipaddress
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil
import torch
import torch.distributed as dist

from lightning_recipes.base import ranks
from lightning_recipes.base.errors import Interrupted, RecipeError, first_line
from lightning_recipes.base.system import STOP_SIGNALS, keep_freed_memory, kill_group
from lightning_recipes.base.targets import searched_folders
from lightning_recipes.base.workers import usable_cores
from lightning_recipes.engine.distributed.hardware import Hardware, started_as_rank
from lightning_recipes.engine.distributed.watchdog import GRACE_SECONDS, watching
from lightning_recipes.engine.process import requeuing_after_save, signal_handler

T = TypeVar("T")


def on_every_rank(hardware: Hardware, work: Callable[..., T], *arguments: Any) -> T:
    with requeuing_after_save():
        if hardware.world_size == 1:
            return work(*arguments)
        if not started_as_rank():
            return _supervise(hardware, work, arguments)
        return _as_rank(hardware, work, arguments, _print_and_exit)


def _as_rank(
    hardware: Hardware, work: Callable[..., T], arguments: tuple[Any, ...], give_up: Callable[[BaseException], None]
) -> T:
    if not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=_stop_with_torchrun, args=(os.getppid(),), daemon=True).start()
        join_group(hardware)
    # NCCL warns of a group that is left open. After a failure, closing it would wait for the other ranks for ever.
    atexit.unregister(_close_group)
    with watching(hardware.timeout_minutes, give_up):
        result = work(*arguments)
    atexit.register(_close_group)
    return result


def _close_group() -> None:
    if dist.is_initialized() and dist.get_backend() == "nccl" and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _print_and_exit(error: BaseException) -> NoReturn:
    stopped = isinstance(error, Interrupted)
    print(error if stopped else f"Error: {error}", file=sys.stderr)
    _exit_now(130 if stopped else 1)


def _exit_now(status: int) -> NoReturn:
    """Exits without the interpreter's clean-up, which may wait for a collective that will never finish."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _supervise(hardware: Hardware, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    job = pickle.dumps((searched_folders, hardware, work, arguments))
    if b"__main__" in job:
        raise RecipeError(
            "Other processes cannot import a class that is defined in a notebook or in the running script. "
            "Move it to a module, or set trainer.devices=1."
        )
    with tempfile.TemporaryDirectory(prefix="lightning-recipes-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(job)
        shared = _environment(hardware.world_size)
        # Each rank leads its own session: Ctrl-C reaches it once, through us, and its workers die with it.
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, name],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            for rank in range(hardware.world_size)
        ]
        try:
            codes = _wait(processes)
        finally:
            for process in processes:
                kill_group(process.pid)
                process.communicate()
        return _outcome(folder, codes)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _environment(world_size: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // world_size))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return {
        **defaults,
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GROUP_RANK": "0",
        "PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path),
    }


def _wait(processes: list[subprocess.Popen[bytes]]) -> list[int | None]:
    deadline, interrupts = float("inf"), 0

    def forward(number: int, frame: object) -> None:
        nonlocal deadline, interrupts
        for process in processes:
            process.send_signal(number)
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS / 2)

    with signal_handler(STOP_SIGNALS, forward):
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            time.sleep(0.05)
    if interrupts > 1 and None in codes:
        raise Interrupted("Stopped without saving.")
    return codes


def _outcome(folder: Path, codes: list[int | None]) -> Any:
    """Returns rank 0's result, or the failure that came first: the other ranks' only follow from it."""
    if all(code == 0 for code in codes):
        return pickle.loads((folder / "result-0").read_bytes())
    failures = [pickle.loads(path.read_bytes()) for path in folder.glob("failure-*")]
    errors = [error for _, error in sorted(failures, key=lambda failure: failure[0])]
    if ours := [error for error in errors if isinstance(error, RecipeError)]:
        raise ours[0]
    for rank, code in enumerate(codes):
        if code and code < 0 and not (folder / f"failure-{rank}").exists():
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            raise RecipeError(f"Rank {rank} was ended by {signal.Signals(-code).name}.{hint}")
    raise errors[0] if errors else RuntimeError(f"The ranks exited with codes {codes}.")


def _die_with_parent() -> None:
    """Kills this rank when its parent ends. The parent holds our standard input open and never writes to it."""
    os.read(0, 1)
    kill_group()


def _stop_with_torchrun(agent: int) -> None:
    """Stops this rank when torchrun is killed, which would leave it running. It gets torchrun's usual time to save."""
    while os.getppid() == agent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(30)
    os.kill(os.getpid(), signal.SIGKILL)


def _be_a_rank(folder: Path) -> int:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    keep_freed_memory()
    rank = os.environ["RANK"]
    if rank != "0":
        warnings.simplefilter("ignore")

    def record(error: BaseException) -> None:
        (folder / f"failure-{rank}").write_bytes(pickle.dumps((time.time(), error)))

    def give_up(error: BaseException) -> NoReturn:
        record(error)
        _exit_now(1)

    try:
        folders, hardware, work, arguments = pickle.loads((folder / "job").read_bytes())
        searched_folders.extend(folders)
        result = _as_rank(hardware, work, arguments, give_up)
    except Interrupted as stop:
        record(stop)
        return 1
    except (RecipeError, KeyboardInterrupt) as error:
        give_up(error)
    except BaseException:
        give_up(RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}"))
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
    return 0


def join_group(hardware: Hardware) -> None:
    # A minute more than the watchdog's limit, so that it speaks first: it knows which rank is late.
    timeout = timedelta(minutes=hardware.timeout_minutes + 1)
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    except dist.DistError as error:
        raise RecipeError(
            f"The ranks could not meet at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}: {first_line(error)} "
            "Check that every node has started and can reach MASTER_ADDR, and that MASTER_PORT is free."
        ) from error
    # torchrun keeps its store over restarts.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if hardware.nodes > 1 and (interface := _interface_to_other_nodes(store, rank, world_size)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if on_gpu := hardware.accelerator == "cuda":
        torch.cuda.set_device(hardware.devices[int(os.environ["LOCAL_RANK"])])
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world_size, timeout=timeout
    )
    ranks.open_host_group(timeout)


def _interface_to_other_nodes(store: dist.Store, rank: int, world_size: int) -> str | None:
    """Returns the interface for gloo, or None where that of the host name will do. On Debian that is loopback."""
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    if not _is_loopback(_address_towards(socket.gethostname())):
        return None
    if _is_loopback(own):  # The first node, which learns its way out from the others.
        addresses = (each.decode() for each in store.multi_get([f"address/{other}" for other in range(world_size)]))
        own = _address_towards(next((each for each in addresses if not _is_loopback(each)), own))
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == own for each in addresses)), None)


def _address_towards(host: str) -> str:
    """Returns this node's address on its route to a host, or else loopback. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda each: each[0])
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    except OSError:
        return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


if __name__ == "__main__":
    sys.exit(_be_a_rank(Path(sys.argv[1])))
