"""Tracing a predictor into an ONNX graph, checking its outputs, and converting it to float16 or int8."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedOpsetsPass
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.core.predictor import OnnxForm, Predictor
from lightning_recipes.int8 import arithmetic, calibration, layers
from lightning_recipes.int8.qdq import unclip_integers
from lightning_recipes.networks.onnx_files import INPUT, OnnxNetwork
from lightning_recipes.schema.spec import InputSpec

_LARGEST_FILE = 2**31
_OLDEST_TRACED = 18


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """ONNX's tools log and warn about their own workings, which a user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def example_images(spec: InputSpec, count: int) -> Tensor:
    """Return smooth random pictures, which drive a network more as photos do than noise would."""
    generator, shape = torch.Generator().manual_seed(count), spec.example(count).shape
    coarse = torch.rand(*shape[:2], 8, 8, generator=generator)
    # Where any size will do, each count of images gets another.
    size = spec.size or (shape[2] - 3 * count, shape[3] + 5 * count)
    return torch.nn.functional.interpolate(coarse, size, mode="bilinear")


def trace(predictor: Predictor, form: OnnxForm, opset: int) -> onnx.ModelProto:
    if sum(tensor.nbytes for tensor in predictor.state_dict().values()) >= _LARGEST_FILE:
        raise RecipeError("The weights take over 2 GiB, which is more than one ONNX file can hold.")
    # In channels-last, pooling is traced as gathering by strides, which is slow and which OpenCV cannot do.
    predictor.to(memory_format=torch.contiguous_format).normalize.memory_format = torch.contiguous_format
    try:
        with quiet_exporter():
            program = torch.onnx.export(
                form.traced or predictor,
                (example_images(predictor.spec, 2),),
                input_names=[INPUT],
                output_names=[form.output, *form.further_outputs],
                dynamic_shapes=[{0: "batch"} | ({} if predictor.spec.size else {2: "height", 3: "width"})],
                opset_version=max(opset, _OLDEST_TRACED),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RecipeError(f"PyTorch cannot export this network: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    # Where the exporter cannot convert a graph, it keeps its own opset and only logs that.
    if (reached := program.model.opset_imports[""]) < opset:
        raise RecipeError(f"PyTorch cannot write this network in opset={opset}. It can in opset={reached}.")
    if form.finish:
        form.finish(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces, with this machine's paths.
    model = ir.to_proto(program.model)
    return model if reached == opset else _in_older_opset(model, opset)


def _in_older_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    for node in model.graph.node:
        # PyTorch spells out a default that the converter would leave on operators that lack it. It also allows
        # for sides of length 0, which no image has.
        for each in list(node.attribute):
            if each.name == "allowzero" or (each.name == "noop_with_empty_axes" and not each.i):
                node.attribute.remove(each)
    try:
        converted = onnx.version_converter.convert_version(model, opset)
        onnx.checker.check_model(converted)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.checker.ValidationError) as error:
        cause = first_line(error).rpartition("failed: ")[2]
        raise RecipeError(f"This network cannot be written in opset={opset} ({cause}). Try a newer one.") from None
    return converted


def portable(checked: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model in a form that older runtimes take too, and without what none of them needs."""
    edited = ir.from_proto(checked)
    unclip_integers(edited)
    RemoveUnusedOpsetsPass()(edited)
    model = ir.to_proto(edited)
    model.ir_version, graph = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), model.graph
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.ClearField("metadata_props")
    if len(graph.output) > 1:
        # onnxruntime's users take the first output, and OpenCV's plain `forward()` returns the last.
        first, again = graph.output[0].name, graph.output.add()
        again.CopyFrom(graph.output[0])
        again.name = f"{first}_again"
        graph.node.append(onnx.helper.make_node("Identity", [first], [again.name]))
    return model


def checked_difference(
    content: bytes, predictor: Predictor, batches: Sequence[Tensor], tolerance: float, advice: str = ""
) -> float:
    """Return the norm of onnxruntime's difference from PyTorch, over that of the outputs."""
    network = OnnxNetwork(content)
    with torch.no_grad():
        theirs, ours = (torch.cat([run(images).flatten() for images in batches]) for run in (network, predictor))
    difference = float((theirs - ours).norm() / ours.norm().clamp(min=torch.finfo(torch.float32).tiny))
    if not difference <= tolerance:
        raise RecipeError(
            f"The outputs of onnxruntime differ from PyTorch's by {difference:.2g} of their size, where "
            f"{tolerance:.2g} is allowed. Nothing was written.{advice}"
        )
    return difference


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """The input and the outputs stay float32, so that a caller's code need not change."""
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with quiet_exporter():
        # ReduceL2 sums squares, which can pass float16's largest number.
        in_fp32 = [*DEFAULT_OP_BLOCK_LIST, "ReduceL2"]
        converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True, op_block_list=in_fp32))
        converted.topological_sort()
    return converted.model


def suits_our_int8(predictor: Predictor) -> bool:
    """An upscaler does not suit it: its layers carry the picture itself, and need all 256 levels."""
    try:
        layers.weighted_layers(predictor.network)
    except RecipeError:
        return False
    return predictor.spec.size is not None


def calibrated(predictor: Predictor, batches: Sequence[Tensor]) -> nn.Module:
    """Return the network with integer weights and measured ranges. It has no check bits, so all 8 carry value."""
    network = calibration.fitted(predictor.network, arithmetic.full_limits)
    calibration.calibrate(network, predictor.network, predictor.normalize, batches)
    return network


class _Feed(CalibrationDataReader):
    def __init__(self, batches: Sequence[Tensor]) -> None:
        self.inputs = ({INPUT: as_input(images).numpy()} for images in batches)

    def get_next(self) -> Any:
        return next(self.inputs, None)


def as_input(images: Tensor) -> Tensor:
    return (images.float() / torch.iinfo(images.dtype).max).contiguous()


def to_int8(model: onnx.ModelProto, batches: Sequence[Tensor]) -> onnx.ModelProto:
    """Apply onnxruntime's quantiser. With no `batches`, the graph measures each input's ranges as it runs."""
    # Weights of 7 bits cannot saturate the 16-bit sums of a CPU that has no VNNI.
    settings: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    with tempfile.TemporaryDirectory() as folder, quiet_exporter():
        path = Path(folder, "int8.onnx")
        if batches:
            settings |= {"op_types_to_quantize": ["Conv", "Gemm", "MatMul"], "nodes_to_exclude": _on_pixels(model)}
            quantize_static(model, path, _Feed(batches), activation_type=QuantType.QUInt8, **settings)
        else:
            # It transposes a Gemm's weights, and would trip over the shapes that older torch notes for them.
            model.graph.ClearField("value_info")
            quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], **settings)
        return onnx.load(path)


def _on_pixels(model: onnx.ModelProto) -> list[str]:
    """Name the convolutions that read the picture. They are little of the work, and most of an upscaler's loss."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}

    def channels(node: onnx.NodeProto) -> int:
        return shapes[node.input[1]][1] * next((each.i for each in node.attribute if each.name == "group"), 1)

    convolutions = (node for node in model.graph.node if node.op_type == "Conv" and node.input[1] in shapes)
    return [node.name for node in convolutions if channels(node) <= 3]
