"""Turns the marks that stored layers leave in an ONNX graph into quantise and dequantise nodes.

A runtime computes a layer in integers only if all that enters and leaves it is quantised. So each batch norm is
folded into the scales of the layer before it, biases become int32, and layers' outputs get grids too.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from lightning_recipes.int8.arithmetic import LARGEST
from lightning_recipes.int8.layers import MARKS

# Rounding before one of these gives what rounding after it does.
_COMMUTING = ("Relu", "Clip", "MaxPool", "Concat", "Reshape", "Flatten", "Identity")
_KEEPING_SIGN = (*_COMMUTING, "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceMax")
_MIDDLE = 128


class _Grid(NamedTuple):
    """Activations are written as uint8, the type for which onnxruntime has fast kernels."""

    scale: float
    zero: int


def write_integers(model: ir.Model) -> None:
    _Rewrite(model.graph).run()
    model.graph.sort()
    for tidy in (RemoveUnusedNodesPass(), RemoveUnusedOpsetsPass(), NameFixPass()):
        tidy(model)


def unclip_integers(model: ir.Model) -> None:
    """Lets the rare activations beyond a layer's range keep their levels above 127. OpenCV 4 cannot clip integers."""
    for node in list(model.graph):
        source = _source(node).producer() if node.op_type == "Clip" else None
        if source is not None and source.op_type == "QuantizeLinear":
            node.outputs[0].replace_all_uses_with(_source(node))
    RemoveUnusedNodesPass()(model)


def _array(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _source(node: ir.Node, position: int = 0) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def _known(node: ir.Node, position: int) -> np.ndarray:
    array = _array(node.inputs[position])
    assert array is not None
    return array


def _only_consumer(value: ir.Value, kinds: tuple[str, ...]) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and consumers[0].op_type in kinds else None


def _is_never_negative(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is None or node.op_type not in _KEEPING_SIGN:
        return False
    floor = _array(node.inputs[1]) if node.op_type == "Clip" and len(node.inputs) > 1 else None
    if node.op_type == "Relu" or (floor is not None and floor >= 0):
        return True
    return all(map(_is_never_negative, node.inputs if node.op_type == "Concat" else node.inputs[:1]))


class _Rewrite:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.spans: dict[ir.Value, float] = {}
        """The largest magnitude that was seen of each layer's output."""
        self.grids: dict[ir.Value, _Grid] = {}
        """The values that travel as integers."""

    def run(self) -> None:
        for mark in self._marks("Span"):
            self.spans[_source(mark)] = float(_known(mark, 1))
            self._bypass(mark)
        for mark in self._marks("Round"):
            if not _known(mark, 1):
                self._bypass(mark)
        rounded = {mark.outputs[0]: self._input_grid(mark) for mark in self._marks("Round")}
        outputs = [self._write_layer(mark, rounded) for mark in self._marks("Weight")]
        for mark in self._marks("Round"):
            self.grids.setdefault(_source(mark), rounded[mark.outputs[0]])
        for output in outputs:
            if output is not None and not output.is_graph_output():
                self._choose_output_grid(output)
        integers = {(value, grid): self._carry(value, grid) for value, grid in self.grids.items()}
        for mark in self._marks("Round"):
            value, grid = _source(mark), rounded[mark.outputs[0]]
            wide = integers.get((value, grid)) or self._convert("QuantizeLinear", value, grid)
            # The layer sees the levels that it was trained with. Below 128, they cannot saturate AVX2's 16-bit sums.
            ends = (self._constant(np.uint8(end)) for end in (max(0, grid.zero - LARGEST), grid.zero + LARGEST))
            self._replace(mark, self._convert("DequantizeLinear", self._add("Clip", wide, *ends), grid))

    def _marks(self, name: str) -> list[ir.Node]:
        return [node for node in self.graph if (node.domain, node.op_type) == (MARKS, name)]

    def _add(self, kind: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        node = ir.node(kind, inputs, attributes)
        self.graph.append(node)
        return node.outputs[0]

    def _constant(self, array: np.ndarray | np.generic) -> ir.Value:
        tensor = ir.tensor(np.asarray(array).copy(), name=f"int8_{len(self.graph.initializers)}")
        value = ir.val(tensor.name, tensor.dtype, list(np.shape(array)), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _convert(self, kind: str, value: ir.Value, grid: _Grid) -> ir.Value:
        return self._add(kind, value, self._constant(np.float32(grid.scale)), self._constant(np.uint8(grid.zero)))

    def _replace(self, node: ir.Node, value: ir.Value) -> None:
        old = node.outputs[0]
        if old.is_graph_output():
            value.name, value.type, value.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(value, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)

    def _bypass(self, node: ir.Node) -> None:
        self._replace(node, _source(node))

    def _input_grid(self, mark: ir.Node) -> _Grid:
        scale = float(_known(mark, 1) / np.float32(LARGEST))
        return _Grid(scale, 0 if _is_never_negative(_source(mark)) else _MIDDLE)

    def _write_layer(self, mark: ir.Node, rounded: dict[ir.Value, _Grid]) -> ir.Value | None:
        """Writes a weight and its bias. Returns the layer's output if it can run in integers."""
        integers, scale = _known(mark, 0), _known(mark, 1).astype(np.float64)
        layer = _only_consumer(mark.outputs[0], ("Conv", "Gemm"))
        bias = _array(layer.inputs[2]) if layer is not None and any(layer.inputs[2:]) else np.zeros(len(scale))
        if layer is None or bias is None:
            self._replace(mark, self._per_channel(integers, scale))
            return None
        gain, shift = self._fold_norm(layer.outputs[0]) or (np.ones(1), np.zeros(1))
        bias, exact = bias * gain + shift, scale * gain
        grid = rounded.get(_source(layer))
        # A scale is positive, and large enough for the bias to fit: only all but dead channels are rounded again.
        scale = np.maximum(np.abs(exact), np.abs(bias) / (grid.scale * 2**30) if grid else 0).clip(min=1e-20)
        integers = np.rint(integers * (exact / scale).astype(np.float32).reshape(-1, *[1] * (integers.ndim - 1)))
        if grid and grid.zero:
            # Inputs above 127 would saturate the kernel for signed weights, so these are written unsigned.
            self._replace(mark, self._per_channel((integers + _MIDDLE).clip(0, 255).astype(np.uint8), scale, _MIDDLE))
        else:
            self._replace(mark, self._per_channel(integers.clip(-128, 127).astype(np.int8), scale))
        layer.resize_inputs(3)
        if grid is None:
            layer.replace_input_with(2, self._constant(bias.astype(np.float32)))
            return None
        if layer.op_type == "Gemm":
            return self._add_bias_after(layer, bias)
        step = scale.astype(np.float32) * np.float32(grid.scale)
        layer.replace_input_with(2, self._per_channel(np.rint(bias / step).astype(np.int32), step))
        return layer.outputs[0]

    def _add_bias_after(self, layer: ir.Node, bias: np.ndarray) -> ir.Value:
        """Adds a Gemm's bias in a node of its own, since OpenCV 4 adds an integer one to the wrong rows."""
        product = ir.node("Gemm", layer.inputs[:2], {name: each.value for name, each in layer.attributes.items()})
        self.graph.append(product)
        total = self._add("Add", product.outputs[0], self._constant(bias.astype(np.float32)))
        self.spans[total] = self.spans.get(layer.outputs[0], 0)
        self._replace(layer, total)
        return total

    def _per_channel(self, integers: np.ndarray, scale: np.ndarray, zero: int = 0) -> ir.Value:
        arrays = (integers, scale.astype(np.float32), np.full(len(scale), zero, integers.dtype))
        return self._add("DequantizeLinear", *map(self._constant, arrays), axis=0)

    def _fold_norm(self, output: ir.Value) -> tuple[np.ndarray, np.ndarray] | None:
        """Removes the batch norm that alone takes this output, and returns what it multiplied by and added."""
        norm = _only_consumer(output, ("BatchNormalization",))
        if norm is None or any(_array(value) is None for value in norm.inputs[1:]):
            return None
        weight, bias, mean, variance = (_known(norm, position).astype(np.float64) for position in range(1, 5))
        gain = weight / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        # A norm that holds its activation too was measured after it, where the output has no span of its own.
        self.spans[output] = self.spans.get(norm.outputs[0], 0)
        self._bypass(norm)
        return gain, bias - mean * gain

    def _choose_output_grid(self, output: ir.Value) -> None:
        """Gives an output the grid of the layer that it reaches unchanged, if any, or else one from its own span."""
        path = [output]
        while path[-1] not in self.grids and (node := _only_consumer(path[-1], _COMMUTING)):
            path.append(node.outputs[0])
        # A runtime drops a ReLU that comes before a grid without negative values.
        rectified = _only_consumer(output, ("Relu",)) is not None
        if path[-1] in self.grids:
            self.grids.update(dict.fromkeys(path[rectified:], self.grids[path[-1]]))
        elif span := self.spans.get(output) or (rectified and self.spans.get(path[1])):
            self.grids[path[rectified]] = _Grid(span / 255, 0) if rectified else _Grid(span / LARGEST, _MIDDLE)

    def _carry(self, value: ir.Value, grid: _Grid) -> ir.Value:
        """Quantises a value, and gives it back to all that take it except the marks. Returns its integers."""
        uses = [use for use in value.uses() if use.node.domain != MARKS]
        integers = self._convert("QuantizeLinear", value, grid)
        for node, position in uses:
            node.replace_input_with(position, self._convert("DequantizeLinear", integers, grid))
        return integers
