import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_recipes.data.sampling import PADDING, ScoreBatchSampler, TrainBatchSampler


def epoch(count, batch, passes=1, ranks=1, number=0):
    """Each step's (sample, seed) pairs, over all passes and ranks."""
    steps = [[] for _ in range(count // batch)]
    for rank in range(ranks):
        place = {"micro_batches": passes, "rank": rank, "world_size": ranks}
        draws = TrainBatchSampler(lambda g: g.permutation(count), steps=len(steps), batch_size=batch, seed=1, **place)
        draws.set_epoch(number)
        for draw in draws:
            steps[draw.step % len(steps)] += zip(draw.indices.tolist(), draw.seeds.tolist(), strict=True)
    return [sorted(step) for step in steps]


@given(st.integers(40, 90), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
def test_ranks_and_passes_take_slices_of_one_global_batch(count, each, passes, ranks):
    batch = each * passes * ranks
    steps = epoch(count, batch, passes, ranks)
    assert steps == epoch(count, batch) != epoch(count, batch, number=1)
    assert len({index for step in steps for index, _ in step}) == count // batch * batch


@given(st.integers(1, 120), st.integers(1, 9), st.integers(1, 5))
def test_each_sample_is_scored_once_in_equally_many_batches(count, batch, ranks):
    dealt = [list(ScoreBatchSampler(count, batch_size=batch, rank=rank, world_size=ranks)) for rank in range(ranks)]
    assert len({len(draws) for draws in dealt}) == 1
    indices = np.concatenate([draw.indices for draws in dealt for draw in draws])
    assert sorted(indices[indices != PADDING]) == list(range(count))
