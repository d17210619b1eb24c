"""The devices, nodes and precision of a job, which are settled before any work starts."""

import os
from dataclasses import dataclass

import torch

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import fastest_precision
from lightning_recipes.base.system import HAS_PROCESS_GROUPS
from lightning_recipes.base.workers import usable_cores
from lightning_recipes.schema.trainer import TrainerConfig


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: tuple[int, ...]
    """The devices of one node: GPU indices, or a number for each CPU process."""
    nodes: int
    precision: str
    timeout_minutes: float = TrainerConfig().rank_timeout_minutes
    """The time for which a rank waits for another."""

    @property
    def world_size(self) -> int:
        return len(self.devices) * self.nodes

    @property
    def first_device(self) -> torch.device:
        """The device for work that only one does."""
        return torch.device("cuda", self.devices[0]) if self.accelerator == "cuda" else torch.device(self.accelerator)

    def __str__(self) -> str:
        if self.accelerator == "cuda":
            kind = torch.cuda.get_device_name(self.devices[0])
        else:
            threads = "1 thread" if (count := torch.get_num_threads()) == 1 else f"{count} threads"
            kind = "Apple GPU" if self.accelerator == "mps" else f"CPU process ({threads})"
        return f"{len(self.devices)} × {kind}" + (f" on each of {self.nodes} nodes" if self.nodes > 1 else "")


def started_as_rank() -> bool:
    """Returns whether a launcher started this process as one of several."""
    return "LOCAL_WORLD_SIZE" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def choose_hardware(trainer: TrainerConfig) -> Hardware:
    adopt_slurm_ranks()
    gpus = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    accelerator: str = trainer.accelerator
    if accelerator in ("auto", "gpu"):
        fallback = "cpu" if accelerator == "auto" else "cuda"
        accelerator = next((name for name, count in gpus.items() if count), fallback)
    if gpus.get(accelerator) == 0:
        raise RecipeError(f"trainer.accelerator={trainer.accelerator}, but PyTorch finds no such GPU here.")

    asked, nodes = trainer.devices, trainer.num_nodes
    count = gpus.get(accelerator, 1) if HAS_PROCESS_GROUPS else 1
    if started_as_rank():
        count = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // count
    elif nodes > 1:
        raise RecipeError(f"trainer.num_nodes={nodes} needs a launcher: start the job with torchrun or srun.")
    devices = asked if isinstance(asked, list) else range(count if asked in ("auto", -1) else int(asked))
    if started_as_rank() and (len(devices) != count or trainer.num_nodes not in (1, nodes)):
        raise RecipeError(
            f"The launcher started {count} process(es) on each of {nodes} node(s), but the config has "
            f"trainer.devices={asked} and trainer.num_nodes={trainer.num_nodes}."
        )
    if accelerator != "cpu" and started_as_rank() and count > gpus[accelerator]:
        raise RecipeError(
            f"The launcher started {count} processes on this node, but this one sees {gpus[accelerator]} GPU(s). Start "
            "one process per GPU, and let each see all of its node's. Under SLURM, ask for --gpus-per-node in place "
            "of --gpus-per-task, and give srun no --gpu-bind."
        )
    if accelerator != "cpu" and max(devices) >= gpus[accelerator]:
        raise RecipeError(f"trainer.devices={asked}, but PyTorch finds {gpus[accelerator]} GPU(s) here.")
    if accelerator == "cpu" and isinstance(asked, list):
        raise RecipeError(f"trainer.devices={asked} lists GPUs, and this job runs on the CPU. Give a count.")
    if len(devices) * nodes > 1 and not HAS_PROCESS_GROUPS:
        raise RecipeError("On Windows a job runs on one device. Set trainer.devices=1, or use WSL for several.")
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())  # torch counts the machine's cores, whatever a container's quota.
    precision = fastest_precision(accelerator) if trainer.precision == "auto" else trainer.precision
    return Hardware(accelerator, tuple(devices), nodes, precision, trainer.rank_timeout_minutes)


def adopt_slurm_ranks() -> None:
    """Sets the variables that torchrun would have set, if `srun` has started several tasks."""
    environ = os.environ
    tasks = int(environ.get("SLURM_STEP_NUM_TASKS", 1))
    if "LOCAL_RANK" in environ or tasks == 1:
        return
    nodes, layout = int(environ["SLURM_STEP_NUM_NODES"]), environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if len({part.partition("(")[0] for part in layout.split(",")}) > 1:  # As in `8(x2),7`.
        raise RecipeError(
            f"srun has spread {tasks} tasks unevenly over {nodes} nodes ({layout}), and every node must run as many. "
            "Use --ntasks-per-node in place of --ntasks."
        )
    from pytorch_lightning.plugins.environments import SLURMEnvironment  # `predict` starts without Lightning.

    hosts = environ.get("SLURM_STEP_NODELIST") or environ["SLURM_NODELIST"]
    environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(hosts))
    # Jobs, and steps of one job, may share a node.
    step = 100 * int(environ["SLURM_JOB_ID"]) + int(environ.get("SLURM_STEP_ID", 0))
    environ.setdefault("MASTER_PORT", str(15_000 + step % 9973))
    environ.update(
        RANK=environ["SLURM_PROCID"],
        LOCAL_RANK=environ["SLURM_LOCALID"],
        GROUP_RANK=environ["SLURM_NODEID"],
        WORLD_SIZE=str(tasks),
        LOCAL_WORLD_SIZE=str(tasks // nodes),
    )
