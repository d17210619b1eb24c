import os
import subprocess
import sys

import pytest
import torch

from lightning_recipes import RecipeError, Run
from lightning_recipes.base import workers
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.schema.trainer import TrainerConfig
from support import reid
from support.forks import free_port
from support.runs import REPOSITORY, as_arguments, weights


@pytest.mark.slow
def test_two_torchrun_nodes_train_the_sharded_head_as_one_process_does(tmp_path):
    root = reid.write_market(tmp_path / "market")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = [REPOSITORY / "train.py", "recipe=demo_reid", *as_arguments(reid.tiny(root, report=False))]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *job], env=environment) for node in range(2)]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    [run] = map(Run, tmp_path.glob("outputs/demo_reid/*"))
    assert "on each of 2 nodes" in (run.dir / "train.log").read_text()
    alone = reid.train_tiny(root)
    torch.testing.assert_close(weights(run), weights(alone), rtol=1e-3, atol=1e-5)
    assert run.metrics == pytest.approx(alone.metrics, abs=1e-3)


def test_slurms_variables_give_each_task_its_place(monkeypatch):
    step = {"STEP_NUM_TASKS": 6, "NTASKS": 6, "STEP_NUM_NODES": 2, "NTASKS_PER_NODE": 3, "JOB_ID": 12}
    step |= {"PROCID": 4, "LOCALID": 1, "NODEID": 1, "NODELIST": "localhost"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in step.items()})
    hardware = choose_hardware(TrainerConfig(accelerator="cpu"))
    assert (len(hardware.devices), hardware.nodes) == (3, 2)
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR")] == ["4", "1", "localhost"]


def under_srun(monkeypatch, gpus=0, **step):
    step = {"STEP_NUM_TASKS": 16, "NTASKS": 16, "STEP_NUM_NODES": 2, "STEP_TASKS_PER_NODE": "8(x2)"} | step
    step = {"JOB_ID": 12, "STEP_ID": 0, "PROCID": 9, "LOCALID": 1, "NODEID": 1, "STEP_NODELIST": "gpu[03-04]"} | step
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in step.items()})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)


def test_a_count_of_tasks_is_enough(monkeypatch):
    under_srun(monkeypatch, gpus=8)
    hardware = choose_hardware(TrainerConfig(precision="bf16"))
    assert (hardware.accelerator, hardware.devices, hardware.nodes) == ("cuda", tuple(range(8)), 2)
    assert os.environ["MASTER_ADDR"] == "gpu03"


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"gpus": 1, "GPUS_PER_TASK": 1}, "sees 1 GPU.*--gpus-per-node in place of --gpus-per-task"),
        ({"gpus": 8, "STEP_TASKS_PER_NODE": "9,7"}, "unevenly.*--ntasks-per-node"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_its_cause(step, cause, monkeypatch):
    under_srun(monkeypatch, **step)
    with pytest.raises(RecipeError, match=cause):
        choose_hardware(TrainerConfig())


@pytest.mark.parametrize(
    ("step", "devices", "nodes", "each"),
    [
        (None, 1, 1, 16),
        (None, 8, 1, 7),
        ({"STEP_NUM_TASKS": 1, "CPUS_PER_TASK": 32}, 8, 1, 3),
        ({"STEP_NUM_TASKS": 2, "CPUS_PER_TASK": 32}, 8, 2, 3),
        ({"STEP_NUM_TASKS": 16, "CPUS_PER_TASK": 6}, 8, 2, 5),
    ],
    ids=["one GPU", "eight GPUs", "one task", "torchrun under srun", "a task per GPU"],
)
def test_workers_follow_a_ranks_share_of_64_cores(step, devices, nodes, each, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 64)
    under_srun(monkeypatch, **step) if step else monkeypatch.setattr(os, "environ", {})
    assert workers.loader_workers("auto", "cuda", devices, nodes) == each
