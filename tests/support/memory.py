"""For a Job's `prepare`: each prints the megabytes that its work adds at the peak, and exits."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.classification.metrics import record
from lightning_recipes.core.scoring import Recorder
from lightning_recipes.reid.config import ScoringConfig
from lightning_recipes.reid.metrics import reranked_similarity


def _peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1000


@contextmanager
def _measured():
    keep_freed_memory()
    before = _peak()
    yield
    print(_peak() - before)
    sys.exit(0)


def rerank():
    with _measured():
        features = torch.randn(16_000, 8, generator=torch.Generator().manual_seed(0))
        reranked_similarity(features, np.arange(10), np.arange(16_000), ScoringConfig())


def validate():
    with _measured():
        recorder, labels, weight = Recorder(), torch.arange(256), torch.randn(4, 20_000)
        for batch in range(50):
            recorder.add("val", record(torch.randn(256, 4) @ weight, labels), labels + 256 * batch)
        assert recorder.gather()["val"]["index"].tolist() == list(range(50 * 256))
