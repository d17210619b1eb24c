"""Windows, spawned workers, containers and large machines, as far as Linux can stand in for them."""

import builtins
import errno
import io
import os
import re
import subprocess
import sys
import textwrap

import pytest

from lightning_recipes import RecipeError, Run
from lightning_recipes.base import system, workers
from lightning_recipes.engine.distributed import hardware
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.schema.trainer import TrainerConfig
from support.classification import tiny
from support.runs import REPOSITORY, as_arguments, command


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(REPOSITORY / name) for name in ("src", "tests"))}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=590)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_module_imports_and_a_demo_runs_with_posix_hidden():
    assert "PASSED demo_reid" in python("-m", "support.demos", "--like-windows", "--no-workers", "demo_reid")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo_classify", "demo_int8", "demo_reid", "demo_sr"])
def test_each_demo_runs_with_posix_hidden_and_spawned_workers(name):
    assert f"PASSED {name}" in python("-m", "support.demos", "--like-windows", name)


@pytest.mark.slow
def test_the_readmes_example_runs_as_a_script_with_spawned_workers(colours, tmp_path):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    example = example.replace('"my_photos"', f'"{colours}", workers=1').replace("128", "32")
    example = example.replace("max_epochs=5", "max_steps=1, limit_val_batches=0")
    script = f"import multiprocessing\nmultiprocessing.set_start_method('spawn')\nprint('Started')\n{example}"
    (tmp_path / "script.py").write_text(script)
    assert python("script.py").count("Started") == 1


SPAWNING = """
    import multiprocessing, os
    from lightning_recipes import RecipeError
    from lightning_recipes.base.workers import in_workers
    os.environ["SET_UP_BY"] = __name__
    def own(name):
        return name
    if {guard}:
        multiprocessing.set_start_method("spawn")
        try:
            print(*in_workers({work}, ["SET_UP_BY"], 1))
        except RecipeError as error:
            print(error)
"""


@pytest.mark.parametrize(
    ("guard", "work", "printed"),
    [
        pytest.param('__name__ == "__main__"', "own", "SET_UP_BY", marks=pytest.mark.slow),
        pytest.param('__name__ == "__main__"', "os.getenv", "__mp_main__", marks=pytest.mark.slow),
        ("True", "os.getenv", "__main__"),
        ("True", "own", "Put the script's work under"),
    ],
)
def test_a_spawned_worker_imports_a_script_only_if_that_has_a_guard(guard, work, printed, tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SPAWNING).format(guard=guard, work=work))
    assert printed in python("script.py")


@pytest.mark.slow
def test_joblibs_jobs_have_workers(colours):
    keys = as_arguments(tiny(colours, data__workers=1) | {"run_dir": "sweep", "seed": "0,1"})
    done = command("train", "-m", "recipe=demo_classify", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", *keys)
    assert [Run(f"sweep/{job}").result.status for job in (0, 1)] == ["finished"] * 2, done.stdout


@pytest.fixture
def quota(monkeypatch):
    """Simulates 192 cores. The test sets what the container's `cpu.max` holds."""
    files, exists, opened = {}, os.path.exists, builtins.open
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr(os.path, "exists", lambda path: path in files or exists(path))
    monkeypatch.setattr(
        builtins, "open", lambda f, *a, **k: io.StringIO(files[f]) if f in files else opened(f, *a, **k)
    )
    return lambda text: files.update({"/sys/fs/cgroup/cpu.max": text})


@pytest.mark.parametrize(
    ("text", "cores", "on_gpu", "on_cpu"), [("800000 100000", 8, 7, 1), ("max 100000", 192, 16, 16)]
)
def test_workers_are_capped_and_keep_to_a_quota(text, cores, on_gpu, on_cpu, quota):
    quota(text)
    assert (workers.usable_cores(), workers.parallel_workers()) == (cores, min(cores, 16))
    assert [workers.loader_workers("auto", device) for device in ("cuda", "cpu")] == [on_gpu, on_cpu]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EMFILE, os.strerror(errno.EMFILE)),
        RuntimeError("Too many open files. Communication with the workers is no longer possible."),
        RuntimeError("received 0 items of ancdata"),
        RecipeError("Cannot read a.jpg: Too many open files."),
    ],
)
def test_running_out_of_open_files_is_explained(error):
    with pytest.raises(RecipeError, match=r"limit of [\d,]+.*data\.workers.*ulimit"), translate_errors():
        raise error


def test_without_process_groups_a_job_has_one_device(monkeypatch):
    monkeypatch.setattr(hardware, "HAS_PROCESS_GROUPS", False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert hardware.choose_hardware(TrainerConfig(precision="32")).devices == (0,)
    with pytest.raises(RecipeError, match="On Windows a job runs on one device"):
        hardware.choose_hardware(TrainerConfig(devices=2))


def test_a_file_is_read_by_position_without_pread(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pread")
    (tmp_path / "file").write_bytes(b"ab\r\n\x1acd")
    descriptor = system.open_descriptor(str(tmp_path / "file"))
    assert [system.read_at(descriptor, *span) for span in ((4, 2), (1, 0), (9, 6))] == [b"\r\n\x1ac", b"a", b"d"]
    os.close(descriptor)
