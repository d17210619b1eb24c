"""The sharded head equals dense PyTorch on one, two and three ranks, whose batches differ in size."""

from itertools import product

import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from lightning_recipes.base import ranks
from lightning_recipes.reid.head.sharded import ShardedHead
from lightning_recipes.reid.module import batch_hard_triplet
from support.reid_head import NAMES, dense_logits, dense_loss, whole
from support.runs import assert_identical, on_each

FEATURES = 5
# With the first, logits are computed again in the backward pass. With the second they are kept.
BUDGETS = (0, 256)


def own_part(tensor, even=False):
    """Rank r's part of a batch of 12. Unless `even`, the parts differ in size."""
    sizes = {1: [12], 2: [6, 6] if even else [9, 3], 3: [4, 4, 4] if even else [7, 1, 4]}[ranks.world_size()]
    return tensor.split(sizes)[ranks.rank()]


def batch(classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(12, 4, generator=generator).double(), torch.randint(classes, (12,), generator=generator)


class Pair(nn.Module):
    """A backbone and a head as a user would join them, in fp64."""

    def __init__(self, classes, **head):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Linear(4, FEATURES), ShardedHead(FEATURES, classes, block_size=3, **head)
        self.double()
        self.head.weight.data *= 100

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)

    def parallel(self):
        self.head.keep_out_of_ddp(self)
        return DistributedDataParallel(self) if ranks.world_size() > 1 else self

    def tensors(self, pick=lambda parameter: parameter):
        """Of the backbone's weight and bias, and of the whole head."""
        weight, bias, rows = (pick(parameter).detach().clone() for parameter in self.parameters())
        return [weight, bias, whole(rows) if self.head.config.sharded else rows]

    def dense(self):
        return [tensor.requires_grad_() for tensor in self.tensors()]


@on_each(1, 2, 3)
def test_the_loss_and_gradients_are_the_dense_ones():
    for name, smoothing, classes, sharded, budget in product(NAMES, (0, 0.1), (13, 2), (True, False), BUDGETS):
        pair = Pair(classes, name=name, label_smoothing=smoothing, sharded=sharded, logits_budget_mib=budget)
        (inputs, labels), reference = batch(classes), pair.dense()
        features = functional.linear(inputs, *reference[:2])
        expected = dense_loss(features, reference[2], labels, name, smoothing)
        expected.backward()
        model = pair.parallel()
        loss, top1 = model(own_part(inputs, not sharded), own_part(labels, not sharded).int())
        loss.backward()
        torch.testing.assert_close(pair.tensors(lambda p: p.grad), [tensor.grad for tensor in reference])
        if sharded:
            torch.testing.assert_close(loss, expected)
            assert top1 == (dense_logits(features, reference[2], None, name).argmax(1) == labels).float().mean()


@on_each(1, 2, 3)
def test_sampling_gives_the_dense_loss_over_the_sampled_classes():
    for name, classes, budget in product(NAMES, (101, 2), BUDGETS):
        pair = Pair(classes, name=name, label_smoothing=0.1, sample_rate=0.2, logits_budget_mib=budget)
        (inputs, labels), reference = batch(classes), pair.dense()
        model = pair.parallel()
        loss, _ = model(own_part(inputs), own_part(labels))
        loss.backward()
        used = whole(pair.head.weight.grad.indices()[0] + pair.head.classes.start)
        assert torch.isin(labels, used).all()
        assert len(used) == classes if classes == 2 else 0.2 * classes < len(used) < 0.55 * classes
        features = functional.linear(inputs, *reference[:2])
        expected = dense_loss(features, reference[2][used], torch.searchsorted(used, labels), name, 0.1)
        expected.backward()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(pair.tensors(lambda p: p.grad), [tensor.grad for tensor in reference])


@on_each(1, 2, 3)
def test_steps_with_clipping_and_accumulation_are_the_dense_ones():
    optimizers = {torch.optim.SGD: {"momentum": 0.9, "nesterov": True}, torch.optim.AdamW: {}}
    for (kind, settings), classes in product(optimizers.items(), (13, 2)):
        pair = Pair(classes, name="am_softmax")
        model, reference = pair.parallel(), pair.dense()
        ours, theirs = (kind(p, lr=0.1, weight_decay=0.01, **settings) for p in (pair.parameters(), reference))
        pair.head.prepare_optimizer(ours)
        for step in range(3):
            ours.zero_grad()
            theirs.zero_grad()
            for inputs, labels in (batch(classes, 2 * step), batch(classes, 2 * step + 1)):
                model(own_part(inputs), own_part(labels)).loss.backward()
                dense_loss(functional.linear(inputs, *reference[:2]), reference[2], labels, "am_softmax").backward()
            norm = nn.utils.clip_grad_norm_(reference, 0.5)
            assert norm > 0.5
            torch.testing.assert_close(pair.head.clip_grad_norm_(pair.parameters(), 0.5), norm)
            ours.step()
            theirs.step()
        torch.testing.assert_close(pair.tensors(), reference)


@on_each(1, 2, 3)
def test_the_triplet_loss_mines_the_global_batch():
    pair, (inputs, labels) = Pair(2), batch(4)
    reference = pair.dense()[:2]
    features, terms = functional.linear(inputs, *reference), []
    for anchor, label in zip(features, labels, strict=True):
        distances = (features - anchor).square().sum(1).clamp_min(1e-12).sqrt()
        terms.append((distances[labels == label].max() - distances[labels != label].min() + 0.3).relu())
    expected = torch.stack(terms).mean()
    expected.backward()
    model = DistributedDataParallel(pair.backbone) if ranks.world_size() > 1 else pair.backbone
    loss = batch_hard_triplet(model(own_part(inputs)), own_part(labels), 0.3)
    loss.backward()
    found = [loss.double(), pair.backbone.weight.grad]
    torch.testing.assert_close(found, [expected, reference[0].grad], rtol=1e-3, atol=1e-3)


@on_each(1, 2, 3)
def test_the_initial_rows_do_not_depend_on_the_ranks():
    head = ShardedHead(FEATURES, 2503, seed=3)
    sizes = ranks.gather(len(head.weight))
    assert max(sizes) - min(sizes) <= 1
    assert_identical(whole(head.weight), ShardedHead(FEATURES, 2503, seed=3, sharded=False).weight.data)
