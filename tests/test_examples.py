import sys

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from lightning_recipes import Run
from support.runs import REPOSITORY


def execute(name, folder):
    notebook = nbformat.read(REPOSITORY / "examples" / f"{name}.ipynb", 4)
    # With no folders to search, the kernel is this interpreter's own.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), transport="ipc", ip="kernel")
    assert kernel.kernel_spec.argv[0] in (sys.executable, "python")
    NotebookClient(notebook, kernel, timeout=600, resources={"metadata": {"path": folder}}).execute(cleanup_kc=True)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_finetuning_shows_a_summary_and_the_mistakes(tmp_path):
    outputs = execute("finetune", tmp_path)
    summary, page = shown(outputs, "text/html")
    assert "<b>finetune</b>, finished" in summary
    assert "Most confident mistakes" in page
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
    assert Run(next(tmp_path.glob("outputs/finetune/*"))).metrics["val/top1"] > 0.8


@pytest.mark.slow
def test_modules_and_the_head_train_under_a_plain_trainer(tmp_path):
    scores, top1 = shown(
        [o for o in execute("own_trainer", tmp_path) if o.output_type == "execute_result"], "text/plain"
    )
    assert "'val/count': 360" in scores
    assert float(top1.removeprefix("tensor(").removesuffix(")")) > 0.5


@pytest.mark.slow
def test_a_new_task_trains_resumes_on_two_devices_evaluates_and_reports(tmp_path):
    execute("new_task", tmp_path)
    [run] = map(Run, tmp_path.glob("outputs/turns/*"))
    assert (run.result.status, run.result.step) == ("finished", 88)
    assert run.metrics["val/top1"] > 0.7
    assert "2 × CPU process" in (run.dir / "train.log").read_text()
    assert "3 turns" in (run.dir / "report.html").read_text()
