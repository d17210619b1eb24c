"""What a subclass overrides wins."""

import pytest
import timm.optim
import torch
from pytorch_lightning.callbacks import (
    ModelCheckpoint,
)

from lightning_recipes.classification import ClassificationModule
from lightning_recipes.extend import InputSpec, TaskModule
from support.tasks import Steps, own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_its_own_optimizer_keeps_its_rate(case, root):
    class Own(case.kind):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.004)

    own_trainer(callbacks=(steps := Steps())).fit(case.module(Own, schedule={"name": "cosine"}), case.data(root))
    assert steps.rates == [0.004] * 8


def test_its_own_scheduler_is_followed_and_resumes_on_the_right_samples(case, root):
    class Own(case.kind):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.008)
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saving = ModelCheckpoint("saved", "{step}", every_n_epochs=1, save_top_k=-1)
    own_trainer(callbacks=[whole := Steps(), saving], enable_checkpointing=True).fit(case.module(Own), case.data(root))
    assert whole.rates == pytest.approx([0.001 * left for left in range(8, 0, -1)])
    # Asking for the run's length starts the workers before Lightning has restored the step.
    own_trainer(callbacks=(rest := Steps())).fit(
        case.module(Own), case.data(root, workers=1), ckpt_path="saved/step=4.ckpt"
    )
    assert (rest.batches, rest.rates) == (whole.batches[4:], whole.rates[4:])


def test_its_own_training_step_trains_and_is_logged(case, root):
    torch.manual_seed(0)

    class Own(case.kind):
        def training_step(self, batch, batch_idx):
            return (self(batch["image"]) - 1).square().mean()

    module = case.module(Own)
    before = [parameter.clone() for parameter in module.network.parameters()]
    trainer = own_trainer(callbacks=(steps := Steps()))
    trainer.fit(module, case.data(root))
    assert not all(map(torch.equal, before, module.network.parameters()))
    assert trainer.progress_bar_metrics["train/loss"] == pytest.approx(sum(steps.losses[4:]) / 4)


def test_the_released_hooks_still_change_the_loss_and_the_scores(case, root):
    class Own(case.kind):
        def losses(self, batch):
            return super().losses(batch) | {"constant": torch.tensor(3.0)}

        def measure(self, batch):
            return super().measure(batch) | {"twos": torch.full((len(batch["image"]),), 2)}

        def summarize(self, records):
            return super().summarize(records) | {"twos": int(records["twos"].sum())}

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.param_groups[-1]["lr_scale"] = 0.5
            return optimizer

    trainer = own_trainer(callbacks=(steps := Steps()))
    trainer.fit(case.module(Own), case.data(root))
    assert (trainer.callback_metrics["train/constant"], trainer.callback_metrics["val/twos"]) == (3, 18)
    assert steps.rates == [5e-4] * 8


def test_a_networks_own_list_is_spared_weight_decay():
    network = {"name": "timm/vit_tiny_patch16_224", "args": {"depth": 1}}
    module = ClassificationModule(network, 3, optimizer={"weight_decay": 0.1, "decay_norm_and_bias": False})
    theirs = timm.optim.param_groups_weight_decay(
        module.network, 0.1, no_weight_decay_list=module.network.no_weight_decay()
    )
    [spared], [expected] = (
        [set(g["params"]) for g in groups if g.get("weight_decay") == 0]
        for groups in (module.parameter_groups(), theirs)
    )
    assert spared == expected
    assert module.network.pos_embed in spared


def test_a_tasks_own_ema_attribute_is_not_taken_for_our_average():
    class Own(TaskModule):
        def __init__(self):
            super().__init__(torch.nn.Conv2d(3, 1, 1), InputSpec(size=(4, 4)))
            self.register_buffer("ema", torch.ones(()))

        def losses(self, batch):
            return {"loss": self(batch).mean()}

    (trainer := own_trainer(max_steps=2)).fit(Own(), torch.utils.data.DataLoader(torch.randn(4, 3, 4, 4), 2))
    trainer.save_checkpoint("last.ckpt")
    saved = torch.load("last.ckpt")
    assert (saved["state_dict"]["ema"], saved.get("weights_variant")) == (1, None)
