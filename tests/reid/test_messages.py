from unittest import mock

from lightning_recipes.base import ranks
from support.reid import write_market
from support.runs import on_each
from support.tasks import CASES, own_trainer


@on_each(2)
def test_the_head_asks_for_batch_sizes_only_where_they_may_differ(tmp_path):
    [case] = [case for case in CASES if case.name == "reid"]
    root = ranks.run_on_rank_zero(lambda: write_market(tmp_path / "market", identities=3))
    for data, messages in ((case.data(root), 0), (case.loader(), 2)):
        with mock.patch.object(ranks, "gather_counts", wraps=ranks.gather_counts) as asked:
            own_trainer(max_steps=1, limit_val_batches=0).fit(case.module(loss={"triplet_weight": 1}), data)
        assert asked.call_count == messages
    assert ranks.gather_counts(5 + ranks.rank()) == [5, 6]
