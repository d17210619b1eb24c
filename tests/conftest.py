import os
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import settings

from support.classification import write_classes

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Its import would ask the network for a newer version.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # Tests expect a CPU's exact results, and its two ranks.


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """One thread, since tests run side by side; and a cache of the tests' own."""
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["LIGHTNING_RECIPES_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    """No test depends on those before it. A seed that one gave to `seed_everything` would be the next one's default."""
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.delenv("PL_SEED_WORKERS", raising=False)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    """The tests write 8 GB in all, so each folder is emptied. Removing it would leave pytest's link to it broken."""
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    shutil.rmtree(tmp_path, ignore_errors=True)
    tmp_path.mkdir(exist_ok=True)


@pytest.fixture
def reports():
    """Ask for this to have runs write their report."""


@pytest.fixture(autouse=True)
def _no_reports(request, monkeypatch):
    """Drawing takes longer than most tests' training."""
    if "reports" not in request.fixturenames:
        monkeypatch.setattr("lightning_recipes.commands.train._write_report", lambda job: None)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes that a tiny network can learn: 48 training and 101 validation images. Read only."""
    root = tmp_path_factory.mktemp("colours")
    write_classes(root / "train", {"blue": 16, "green": 16, "red": 16})
    write_classes(root / "val", {"blue": 34, "green": 34, "red": 33}, seed=1)
    return root
