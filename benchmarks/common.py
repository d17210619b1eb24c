"""What the benchmark scripts share: their one argument, ways to measure, and the table that they print."""

import argparse
import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lightning_recipes.base.precision import fastest_precision


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder that holds the data sets of docs/benchmarks.md")
    return arguments


def native_bf16() -> bool:
    return fastest_precision("cpu") == "bf16-mixed"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("torch", "pytorch-lightning"))
    bf16 = "native bf16" if native_bf16() else "no native bf16"
    return f"{name}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, {bf16}; {versions}"


def print_table(header: list[str], rows: list[list[object]]) -> None:
    """As Markdown, under a line on the machine."""
    print(f"\n{machine()}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def in_new_process(work: Callable[..., Any], *arguments: Any, start: str = "fork") -> Any:
    """A peak of memory or an allocator's setting cannot be taken back, so a measurement gets its own process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(work, *arguments).result()


def resident(field: str, reset_peak: bool = False) -> int:
    """This process's resident bytes on Linux: `VmRSS` now, or `VmHWM` at their peak."""
    if reset_peak:
        Path("/proc/self/clear_refs").write_text("5")
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
