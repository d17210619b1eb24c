"""ONNX files that other tools wrote or saved again."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from lightning_recipes import RecipeError, load
from support.super_resolution import photo

KERNEL = np.random.default_rng(0).uniform(0, 2 / 27, (27, 3, 3, 3)).astype(np.float32)


def upscaler(shape=("n", 3, "h", "w"), dtype=np.float32, multiple=1):
    """A convolution and a ×3 pixel shuffle, under other names than ours."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("SpaceToDepth", ["in"], ["blocks"], blocksize=multiple),
        helper.make_node("DepthToSpace", ["blocks"], ["same"], blocksize=multiple),
        helper.make_node("Conv", ["same", "kernel"], ["maps"], pads=[1] * 4),
        helper.make_node("DepthToSpace", ["maps"], ["out"], blocksize=3, mode="CRD"),
    ]
    ends = [helper.make_tensor_value_info("in", kind, shape)], [helper.make_tensor_value_info("out", kind, None)]
    graph = helper.make_graph(nodes, "theirs", *ends, [numpy_helper.from_array(KERNEL.astype(dtype), "kernel")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def assert_upscales(file):
    pixels = photo(77, 101)
    maps = functional.conv2d(torch.from_numpy(pixels).permute(2, 0, 1)[None].float(), torch.tensor(KERNEL), padding=1)
    expected = functional.pixel_shuffle(maps, 3)[0].permute(1, 2, 0).clamp(0, 255).numpy()
    [result] = load(file).predict(pixels)
    assert result.pixels.shape == expected.shape
    # Padding to a size that the graph takes changes the last row and column.
    np.testing.assert_allclose(result.pixels[:-3, :-3], expected[:-3, :-3], atol=1)


@pytest.mark.parametrize(
    "form",
    [{}, {"dtype": np.float16}, {"multiple": 4}, {"shape": (1, 3, "h", "w")}, {"shape": (1, 3, 64, 64)}],
    ids=str,
)
def test_a_communitys_upscaler_has_its_scale_measured(form):
    onnx.save(upscaler(**form), "theirs.onnx")
    assert_upscales("theirs.onnx")


def test_a_graph_that_is_no_upscaler_is_refused():
    model = upscaler()
    model.graph.node[-1].CopyFrom(helper.make_node("GlobalAveragePool", ["maps"], ["out"]))
    onnx.save(model, "theirs.onnx")
    with pytest.raises(RecipeError, match="lacks the metadata"):
        load("theirs.onnx")


def test_external_data_is_read_from_beside_the_file():
    Path("models").mkdir()
    onnx.save(upscaler(), "models/x3.onnx", save_as_external_data=True, location="x3.onnx.data", size_threshold=0)
    Path("x3.onnx.data").write_bytes(bytes(KERNEL.nbytes))
    assert_upscales("models/x3.onnx")
    Path("models/x3.onnx.data").unlink()
    with pytest.raises(RecipeError, match="Cannot read the weights beside"):
        load("models/x3.onnx")


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
@pytest.mark.parametrize("location", ["private.txt", "../private.txt", "x3.onnx.data"])
def test_a_graph_reads_no_other_file(place, location):
    Path("private.txt").write_bytes(bytes(KERNEL.nbytes))
    Path("x3.onnx.data").symlink_to("private.txt")
    model = upscaler()
    kernel = model.graph.initializer.pop()
    onnx.external_data_helper.set_external_data(kernel, location)
    kernel.ClearField("raw_data")
    constant = helper.make_node("Constant", [], ["kernel"], value=kernel)
    if place == "initializer":
        model.graph.initializer.append(kernel)
    elif place == "constant":
        model.graph.node.insert(0, constant)
    else:
        branch = helper.make_graph(
            [constant], "", [], [helper.make_tensor_value_info("kernel", TensorProto.FLOAT, None)]
        )
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
        model.graph.node.insert(0, helper.make_node("If", ["yes"], ["kernel"], then_branch=branch, else_branch=branch))
    Path("x3.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(RecipeError, match=r"has weights in another file|Cannot read the weights beside"):
        load("x3.onnx")
