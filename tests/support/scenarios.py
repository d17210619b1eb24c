"""Work for `on_ranks`, which must be importable by other processes."""

from functools import partial
from pathlib import Path

import pytest

from lightning_recipes import Interrupted, evaluate, train
from lightning_recipes.base import ranks
from support import reid
from support.classification import tiny, train_tiny
from support.damage import flip_a_weight
from support.runs import CARRY_ON, checkpoint, stop_at


def train_and_score(root, reference, few):
    results = {
        "plain": train_tiny(root, trainer__gradient_clip_val=0.5, trainer__accumulate_grad_batches=2),
        "scores": evaluate(reference).metrics,
        "few": evaluate(reference, {"data.root": few}).metrics,
    }
    results["unbroken"] = train_tiny(root, "noisy_network")
    with pytest.raises(Interrupted):
        train("demo_classify", tiny(root, "noisy_network", run_dir="broken") | stop_at(5))
    results["resumed"] = train(resume="broken", overrides=CARRY_ON)
    return results


def resume_past_damaged_files(root):
    """An unbroken run with a sharded head, and two that were resumed after damage to their newest checkpoint."""

    def flip(folder):
        flip_a_weight(folder / "last.ckpt")

    def zero_the_last_ranks_shard(folder):
        shard = max((folder / checkpoint(folder.parent)["lightning_recipes"]["shards"]).iterdir())
        shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))

    keys = reid.tiny(root, checkpointing__keep_every_steps=2, report=False)
    runs = [train("demo_reid", keys)]
    for harm in (flip, zero_the_last_ranks_shard):
        with pytest.raises(Interrupted):
            train("demo_reid", keys | stop_at(3) | {"run_dir": harm.__name__})
        ranks.run_on_rank_zero(partial(harm, Path(harm.__name__, "checkpoints")))
        runs.append(train(resume=harm.__name__, overrides=CARRY_ON))
    return runs
