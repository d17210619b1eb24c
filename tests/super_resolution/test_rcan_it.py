import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from lightning_recipes import export, load, load_recipe
from lightning_recipes.core.optimization import build_optimizer
from lightning_recipes.super_resolution import RCAN, SuperResolutionDataModule
from lightning_recipes.super_resolution.pixels.resize import downscale
from support.runs import assert_identical, weights
from support.super_resolution import broken_and_resumed, photo, save, train_tiny


@pytest.mark.parametrize("factors", [[2], [3], [2, 2]])
def test_a_checkpoint_of_rcan_it_gives_its_computation_and_goes_back(factors, capsys):
    """The keys and the steps are those of ptsr/model in zudi-lin/rcan-it."""
    block = "body.0.body.0.body"
    shapes = {"sub_mean": (3, 3, 1), "add_mean": (3, 3, 1), "head.0": (8, 3, 3), "tail.1": (3, 8, 3)}
    shapes |= dict.fromkeys([f"{block}.0", f"{block}.2", "body.0.body.1", "body.1"], (8, 8, 3))
    shapes |= {f"{block}.3.excitation.0": (2, 8, 1), f"{block}.3.excitation.2": (8, 2, 1)}
    shapes |= {f"tail.0.{3 * stage}": (8 * factor**2, 8, 3) for stage, factor in enumerate(factors)}
    torch.manual_seed(0)
    state = {f"{name}.weight": torch.randn(*shape, shape[2]) / 10 for name, shape in shapes.items()}
    state |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    torch.save({"iteration": 9, "state_dict": state, "optimizer": {"state": {}}}, "model_best.pth.tar")

    def conv(name, x):
        return functional.conv2d(x, state[f"{name}.weight"], state[f"{name}.bias"], padding="same")

    images = torch.rand(1, 3, 7, 6)
    first = conv("head.0", conv("sub_mean", 255 * images))
    branch = conv(f"{block}.2", functional.silu(conv(f"{block}.0", first)))
    squeezed = functional.silu(conv(f"{block}.3.excitation.0", branch.mean((2, 3), keepdim=True)))
    x = first + 0.1 * branch * conv(f"{block}.3.excitation.2", squeezed).sigmoid()
    x = first + conv("body.1", first + conv("body.0.body.1", x))
    for stage, factor in enumerate(factors):
        x = functional.silu(functional.pixel_shuffle(conv(f"tail.0.{3 * stage}", x), factor))
    keys = {"init_from": "model_best.pth.tar", "data.scale": int(np.prod(factors))}
    keys |= {"model.args": {"groups": 1, "blocks": 1, "width": 8, "reduction": 4}}
    ours = load(None, keys, recipe="div2k_rcan").network(images)
    torch.testing.assert_close(ours, conv("add_mean", conv("tail.1", x)) / 255)
    assert capsys.readouterr().out == ""
    assert_identical(
        safetensors.torch.load_file(export(None, keys, recipe="div2k_rcan", output="a.safetensors")), state
    )
    load(None, keys, recipe="div2k_rcan_classic")
    assert "RCAN-it's files need model.args.activation=silu model.args.res_scale=0.1" in capsys.readouterr().out


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("size", [0, 0.1, 20])
def test_lamb_is_the_papers_formula_with_the_clamp(size, decay):
    generator = np.random.default_rng(0)
    expected, first, second = size * generator.normal(size=(6, 6)), 0, 0
    weight = torch.tensor(expected, requires_grad=True)
    config = load_recipe("div2k_rcan", {"optimizer.weight_decay": decay}).optimizer
    optimizer = build_optimizer([{"params": [weight]}], config)
    for gradient in generator.normal(size=(5, 6, 6)):
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        update, norm = first / (np.sqrt(second) + 1e-6) + decay * expected, np.linalg.norm(expected)
        expected = expected - 0.0032 * (min(norm, 10) / np.linalg.norm(update) if norm else 1) * update
        np.testing.assert_allclose(weight.detach(), expected, rtol=0, atol=1e-9)
    assert (norm > 10) == (size == 20)


def test_dropping_by_batch_skips_the_work_and_keeps_the_mean():
    torch.manual_seed(0)
    network = RCAN(2, groups=1, blocks=1, width=4, stochastic_depth=0.25, drop_by="batch")
    block, features, calls = network.body[0].body[0], torch.rand(1, 4, 3, 3), []
    block.body[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        branches = torch.stack([block(features) - features for _ in range(600)])
        assert len(calls) == branches.flatten(1).any(1).sum() == pytest.approx(450, abs=35)
        torch.testing.assert_close(branches.mean(0), block.eval()(features) - features, rtol=0.08, atol=1e-6)


def test_a_run_that_skips_blocks_under_the_clamp_resumes_exactly(photos):
    keys = {"model__args__stochastic_depth": 0.7, "model__args__drop_by": "batch"}
    keys |= {"optimizer__name": "lamb", "optimizer__max_weight_norm": 0.5, "optimizer__always_adapt": True}
    unbroken = train_tiny(photos, "rcan", **keys)
    assert_identical(weights(broken_and_resumed(photos, "rcan", 2, "broken", **keys)), weights(unbroken))


@pytest.mark.parametrize("with_inputs", [True, False])
@pytest.mark.parametrize("nested", [True, False])
def test_div2k_and_flickr2k_are_one_training_set(nested, with_inputs, tmp_path):
    parts = {"DIV2K_train": ("0001", "0002"), "DIV2K_valid": ("0801",), "Flickr2K": ("000001", "000002", "000003")}
    for part, names in parts.items():
        folder = tmp_path / "DF2K" / (part.partition("_")[0] * nested)
        for name in names:
            save(folder / f"{part}_HR" / f"{name}.png", high := photo(seed=int(name) + len(part) * 1000 + len(name)))
            if with_inputs or part != "Flickr2K":
                save(folder / f"{part}_LR_bicubic" / "X2" / f"{name}x2.png", downscale(high, 2))
    data = SuperResolutionDataModule(tmp_path / "DF2K", patch_size=8)
    assert (len(data.train_set), len(data.scored_sets["val"][0]), data.train_set.is_paired) == (5, 1, with_inputs)
    for low, high in map(data.train_set.aligned, range(5)):
        np.testing.assert_array_equal(low, downscale(high, 2))
