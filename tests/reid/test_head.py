import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from timm.optim import Lamb
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_recipes import RecipeError
from lightning_recipes.reid.head import blocks, rowwise, shards
from lightning_recipes.reid.head.sharded import ShardedHead
from support.reid_head import NAMES, dense_loss
from support.runs import assert_identical


def step(head, optimizer, passes=1):
    optimizer.zero_grad()
    for _ in range(passes):
        head(torch.randn(4, 3), torch.randint(head.num_classes, (4,))).loss.backward()


@pytest.mark.parametrize("kind", rowwise._ROW_WISE)
def test_sampling_moves_the_sampled_rows_as_the_dense_optimizer_does_and_no_others(kind, monkeypatch):
    monkeypatch.setattr(rowwise, "block_rows", lambda *_: 5)
    torch.manual_seed(0)
    head = ShardedHead(3, 60, name="am_softmax", sample_rate=0.1)
    dense = head.weight.detach().clone().requires_grad_()
    settings = {"lr": 0.01, "weight_decay": 0.1} | ({"momentum": 0.9} if kind is torch.optim.SGD else {})
    ours, theirs = kind(head.parameters(), **settings), kind([dense], **settings)
    head.prepare_optimizer(ours)
    for passes in (1, 2, 1):
        step(head, ours, passes)
        dense.grad = head.weight.grad.to_dense()
        others = ~dense.grad.any(1)
        assert 60 - others.sum() <= 10 * passes
        before = {key: value.clone() for key, value in (theirs.state[dense] | {"weight": dense.data}).items()}
        ours.step()
        theirs.step()
        expected = theirs.state[dense] | {"weight": dense.data}
        for key, value in expected.items():
            if value.ndim:
                value[others] = before.get(key, torch.zeros_like(value))[others]
        torch.testing.assert_close(ours.state[head.weight] | {"weight": head.weight.data}, expected)
        assert_identical(head.weight.data[others], before["weight"][others])


def test_every_class_is_sampled_equally_often():
    torch.manual_seed(0)
    head, counts = ShardedHead(3, 41, sample_rate=0.25), torch.zeros(41)
    for _ in range(400):
        head.zero_grad()
        head(torch.randn(1, 3), torch.tensor([7])).loss.backward()
        counts[head.weight.grad.indices()[0]] += 1
    assert counts[7] == 400
    assert (counts[torch.arange(41) != 7] - 100).abs().max() < 35


class Largest(TorchDispatchMode):
    sizes = ()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes = (*self.sizes, result.numel())
        return result


def test_the_logits_are_never_whole_and_accumulation_makes_no_second_gradient(monkeypatch):
    head = ShardedHead(4, 1000, name="arcface", label_smoothing=0.1, block_size=50, logits_budget_mib=0)
    head.weight.grad = torch.zeros_like(head.weight)
    monkeypatch.delattr(blocks, "empty_rows")
    with Largest() as seen:
        head(torch.randn(32, 4, requires_grad=True), torch.arange(32)).loss.backward()
    assert max(seen.sizes) == 50 * 32
    assert head.weight.grad.any()


@pytest.mark.parametrize(("rate", "rows"), [(1, 1024), (0.25, 280)])
def test_logits_are_computed_again_only_above_the_budget(rate, rows):
    for spare, products in ((0, 3), (-1, 4)):
        head = ShardedHead(4, 1024, sample_rate=rate, block_size=50, logits_budget_mib=(rows * 32 * 4 + spare) / 2**20)
        with FlopCounterMode(display=False) as counter:
            head(torch.randn(32, 4, requires_grad=True), torch.arange(32)).loss.backward()
        assert counter.get_total_flops() == products * 2 * rows * 32 * 4


def test_a_second_backward_pass_gives_the_first_ones_gradient():
    head, features = ShardedHead(4, 100, name="arcface", block_size=16), torch.randn(8, 4, requires_grad=True)
    loss = head(features, torch.arange(8)).loss
    first, second = (torch.autograd.grad(loss, features, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("budget", [0, 256])
@pytest.mark.parametrize("rate", [1, 0.5])
def test_blocks_shared_among_threads_give_one_threads_steps(rate, budget, monkeypatch):
    monkeypatch.setattr(rowwise, "block_rows", lambda *_: 5)
    results = []
    for threads in (3, 1):  # The tests' own count comes last.
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        keys = {"name": "arcface", "sample_rate": rate, "logits_budget_mib": budget, "label_smoothing": 0.1}
        head = ShardedHead(3, 203, block_size=7, **keys)
        optimizer = torch.optim.Adam(head.parameters(), eps=1e-3)
        head.prepare_optimizer(optimizer)
        features = torch.randn(4, 3, requires_grad=True)
        for _ in range(3):
            optimizer.zero_grad()
            head(features, torch.randint(203, (4,))).loss.backward()
            optimizer.step()
        with torch.inference_mode():
            results.append([head.weight, features.grad, head.eval()(features, torch.arange(4)).loss])
        with ThreadPoolExecutor() as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == threads
    assert any(thread.name.startswith("blocks") for thread in threading.enumerate())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_stays_near_fp32(name, dtype):
    torch.manual_seed(0)
    head, features, labels = ShardedHead(32, 50, name=name, block_size=16), torch.randn(8, 32), torch.arange(8)
    weight = head.weight.detach().clone().requires_grad_()
    expected = dense_loss(features, weight, labels, name)
    expected.backward()
    with torch.autocast("cpu", dtype):
        loss, _ = head(features.to(dtype), labels)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert (head.weight.grad - weight.grad).norm() < 0.05 * weight.grad.norm()


@pytest.mark.parametrize("direction", [1, -1])
def test_arcface_is_finite_at_the_poles(direction):
    head = ShardedHead(3, 4, name="arcface")
    features = (direction * head.weight.detach()).requires_grad_()
    loss, top1 = head(features, torch.arange(4))
    loss.backward()
    assert top1 == (direction == 1)
    assert torch.cat([features.grad, head.weight.grad]).isfinite().all()


def test_bad_input_is_refused():
    head = ShardedHead(3, 5)
    with pytest.raises(RecipeError, match="Lamb has no row-wise form"):
        head.prepare_optimizer(Lamb(head.parameters()))
    with pytest.raises(RecipeError, match=r"N×3 features and N labels, not \[2, 4\]"):
        head(torch.zeros(2, 4), torch.zeros(2))
    with pytest.raises(RuntimeError, match="not a class of the head"):
        head(torch.zeros(1, 3), torch.tensor([5]))
    with pytest.raises(RecipeError, match=r"sample_rate needs head\.sharded"):
        ShardedHead(3, 5, sample_rate=0.5, sharded=False)
    with pytest.raises(RecipeError, match="not softmax"):
        ShardedHead(3, 5, margin=0.2)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A head and its optimizer after a step, in three files."""
    monkeypatch.setattr(shards, "_FILE_ELEMENTS", 12)
    head = ShardedHead(3, 11)
    optimizer = torch.optim.Adam(head.parameters())
    step(head, optimizer)
    optimizer.step()
    head.save(tmp_path, optimizer)
    return head, optimizer


def test_saved_rows_and_optimizer_state_come_back_also_to_a_replicated_head(saved, tmp_path):
    head, optimizer = saved
    other = ShardedHead(3, 11, seed=1, sharded=False)
    fresh = torch.optim.Adam(other.parameters())
    other.load(tmp_path, fresh)
    assert_identical([other.weight, fresh.state[other.weight]], [head.weight, optimizer.state[head.weight]])
    with pytest.raises(RecipeError, match="holds a saved head already"):
        head.save(tmp_path)


def test_each_fault_of_the_files_has_its_message(saved, tmp_path):
    head, middle = saved[0], tmp_path / "rows-4-8.safetensors"
    with pytest.raises(RecipeError, match="head of 11 classes × 3 features, and this one has 12 × 3"):
        ShardedHead(3, 12).load(tmp_path)
    save_file({k: v.clone() for k, v in load_file(middle).items()}, middle, {"kind": "head", "format_version": "2"})
    with pytest.raises(RecipeError, match="format version 2"):
        head.load(tmp_path)
    middle.write_bytes(middle.read_bytes()[:-5])
    with pytest.raises(RecipeError, match="cut off"):
        head.load(tmp_path)
    middle.unlink()
    with pytest.raises(RecipeError, match="lacks the file that starts at row 4"):
        head.load(tmp_path)
