import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lightning_recipes import RecipeError
from lightning_recipes.int8 import arithmetic, calibration, layers
from support.int8 import Residual, large
from support.runs import assert_identical

shapes = st.tuples(st.integers(1, 9), st.sampled_from([1, 3, 4, 8]), st.integers(1, 3), st.integers(1, 3))
formats = st.sampled_from([torch.contiguous_format, torch.channels_last])


def random_weight(shape, layout=torch.contiguous_format):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(memory_format=layout)


@given(shapes, formats, st.booleans())
def test_integers_follow_the_formula(shape, layout, per_channel):
    weight = random_weight(shape, layout)
    values = weight.numpy()
    scale = np.abs(values).max((1, 2, 3) if per_channel else None, keepdims=True) / np.float32(127)
    integers = arithmetic.quantize(weight, arithmetic.max_scale(weight, per_channel))
    assert integers.dtype == torch.int8
    assert np.array_equal(integers.numpy(), np.rint(values / scale))
    assert arithmetic.count_large(integers) == large(integers)


@given(shapes, formats)
def test_throttling_clamps_the_first_seven_in_logical_order_with_their_masters(shape, layout):
    weight = random_weight(shape, layout)
    start, scale = weight.clone(), arithmetic.max_scale(weight)
    before = arithmetic.throttle(weight, scale)
    assert torch.equal(before, arithmetic.quantize(start, scale))
    expected = [v if i % 8 == 7 else min(max(v, -64), 63) for i, v in enumerate(before.flatten().tolist())]
    expected = torch.tensor(expected, dtype=torch.int8).view(shape)
    assert torch.equal(arithmetic.quantize(weight, scale), expected)
    assert torch.equal(arithmetic.constrain(before), expected)
    assert torch.equal(arithmetic.quantize(arithmetic.project(start, scale), scale), expected)
    assert torch.equal(weight, torch.where(expected == before, start, expected * scale[0]))


def test_gradients_pass_straight_through():
    weight = random_weight((4, 3, 2, 2)).requires_grad_()
    arithmetic.round_weight(weight, arithmetic.max_scale(weight.detach()) / 2).backward(weight.detach())
    assert torch.equal(weight.grad, weight)

    values = torch.tensor([-300.0, -1.4, 0.6, 127.0, 128.0], requires_grad=True)
    rounded = arithmetic.round_activation(values, torch.tensor(127.0))
    rounded.sum().backward()
    assert (rounded.tolist(), values.grad.tolist()) == ([-127, -1, 1, 127, 127], [0, 1, 1, 1, 0])
    assert torch.equal(arithmetic.round_activation(values, torch.tensor(0.0)), values)


def test_a_fitted_scale_is_as_good_as_a_fine_search_and_better_than_the_plain_ones():
    weight = random_weight((24, 111, 3, 3)) ** 3
    weight[5] = 0

    def error(scale):
        integers = arithmetic.constrain(arithmetic.quantize(weight, scale))
        return (arithmetic.dequantize(integers, scale) - weight).square().sum((1, 2, 3))

    plain, fitted = arithmetic.max_scale(weight, True), error(arithmetic.fit_scale(weight))
    searched = torch.stack([error(plain * factor) for factor in torch.linspace(0.5, 3, 500)]).amin(0)
    assert fitted.sum() < 1.03 * searched.sum()
    assert fitted.sum() < 0.97 * min(error(plain).sum(), error(plain * 127 / 63).sum())


def test_a_fitted_difference_filter_still_sums_to_zero():
    network = nn.Linear(3, 2, bias=False)
    network.weight.data = torch.tensor([[1.0, -2, 1], [-1, 2, -1]])
    assert calibration.fitted(network).integers.sum(1).tolist() == [0, 0]


def test_a_calibrated_limit_is_as_good_as_a_search_on_the_values():
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).relu() ** 1.5
    network = layers.stored_copy(nn.Sequential(nn.Linear(100, 1)))
    calibration.measure_ranges(network, nn.Identity(), values.view(10, -1, 100))

    def error(limit):
        return (arithmetic.round_activation(values, limit) - values).square().sum()

    assert error(network[0].input.limit) < 1.02 * min(map(error, values.max() * torch.linspace(0.5, 1, 51)))


def test_corrected_biases_leave_no_mean_error_and_the_original_as_it_was():
    torch.manual_seed(0)
    images = torch.rand(32, 3, 6, 6) + 1
    for original in (
        nn.Sequential(nn.Conv2d(3, 5, 3)),
        nn.Sequential(nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5)),
    ):
        expected = original.eval()(images)
        network = calibration.fitted(original)
        assert (network(images) - expected).mean((0, 2, 3)).abs().max() > 1e-3
        calibration.measure_ranges(network, nn.Identity(), [images])
        calibration.correct_biases(network, original, nn.Identity(), images.split(20))
        assert (network(images) - expected).mean((0, 2, 3)).abs().max() < 1e-5
        assert torch.equal(original(images), expected)


def test_a_stored_layer_computes_what_integer_arithmetic_does():
    torch.manual_seed(0)
    layer, images = layers.stored_copy(nn.Conv2d(3, 5, 3)), torch.randn(2, 3, 6, 6)
    layer.input.limit.fill_(2)
    step = torch.tensor(2.0) / 127
    sums = functional.conv2d((images / step).round().clamp(-127, 127).long(), layer.integers.long())
    torch.testing.assert_close(layer(images), sums * step * layer.scale[:, None, None] + layer.bias[:, None, None])


def test_simulated_stored_and_pickled_networks_agree():
    torch.manual_seed(0)
    network, images = Residual(3), torch.randn(4, 3, 12, 12)
    layers.simulate(network)
    network(images)
    layers.update_ranges(layers.layers_of_type(network, layers.Range), 0.9)
    stored = pickle.loads(pickle.dumps(layers.stored_copy(network)))
    assert_identical(stored(images), network.eval()(images))
    assert not any(key.endswith("master") for key in stored.state_dict())


def test_ranges_follow_a_moving_average_and_ignore_an_overflow():
    part, limits = layers.Range(True, torch.device("cpu")), []
    for peaks in ([2.0], [1.0, -4.0], [float("inf")], [float("nan")], []):
        for peak in peaks:
            part(torch.tensor([peak, 0.5]))
        layers.update_ranges([part], 0.999)
        limits.append(part.limit.item())
    assert limits == pytest.approx([2] + [0.999 * 2 + 0.001 * 4] * 4, rel=1e-6)


def test_a_layer_keeps_its_own_forward():
    layer, images = timm.layers.Conv2dSame(3, 4, 3, stride=2), torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(layers.stored_copy(layer)(images), layer(images), atol=0.02, rtol=0)


def test_a_network_with_other_weights_is_refused_by_name():
    with torch.device("meta"):
        network = torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8)
    with pytest.raises(RecipeError, match=r"convolutions and linear layers.*pos_embedding"):
        layers.simulate(network)
