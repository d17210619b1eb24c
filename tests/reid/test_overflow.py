"""An overflow in one rank's shard makes every rank skip the step."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision

from lightning_recipes.base import ranks
from support.reid import write_market
from support.reid_ranks import head_state, own_fit
from support.runs import assert_identical, on_each


class Overflow(pl.Callback):
    """Spoils the last rank's shard in the first pass of step 1, and records every rank's state after each step."""

    def __init__(self):
        self.history = []

    def on_after_backward(self, trainer, module):
        if trainer.fit_loop.epoch_loop.total_batch_idx == 2 and trainer.global_rank == trainer.world_size - 1:
            gradient = module.head.weight.grad
            (gradient._values() if gradient.is_sparse else gradient)[0, 0] = torch.inf

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if module.ends_step(batch_idx):
            backbone = torch.cat([parameter.detach().flatten() for parameter in module.network.parameters()])
            everyone = ranks.gather((backbone, trainer.precision_plugin.scaler.get_scale()))
            self.history.append((everyone, head_state(module)))


@on_each(1, 2, 3)
def test_all_ranks_skip_together_and_keep_one_loss_scale(tmp_path):
    root = ranks.run_on_rank_zero(lambda: write_market(tmp_path / "data"))
    # With clipping the optimizer is the plain one, and without it the fused one.
    for rate, clip in ((1, None), (1, 1.0), (0.3, None), (0.3, 1.0)):
        overflow, scaler = Overflow(), torch.amp.GradScaler("cpu", init_scale=16)
        stock = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": clip}
        own_fit(root, {"sample_rate": rate}, max_steps=3, accumulate_grad_batches=2, callbacks=overflow, **stock)
        for (everyone, _), scale in zip(overflow.history, (16, 8, 8), strict=True):
            assert_identical(everyone, [(everyone[0][0], float(scale))] * len(everyone))
        before, skipped, after = ([everyone[0][0], head] for everyone, head in overflow.history)
        assert_identical(skipped, before)
        assert not torch.equal(after[0], before[0])
        assert not torch.equal(after[1]["weight"], before[1]["weight"])
