"""Writing a model as ONNX or as safetensors."""

from pathlib import Path
from typing import Literal

import onnx
import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from lightning_recipes import __version__
from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.engine.models import Model
from lightning_recipes.exporting import precision
from lightning_recipes.exporting.data import ModelData
from lightning_recipes.exporting.metadata import metadata, run_record
from lightning_recipes.exporting.tracing import checked_difference, examples, traced
from lightning_recipes.int8.layers import is_stored
from lightning_recipes.int8.predictor import with_integers
from lightning_recipes.networks.checkpoints import CHECKSUM_KEY, checksum, verify_safetensors
from lightning_recipes.networks.layers import is_transformer
from lightning_recipes.networks.onnx_files import PRODUCER, is_onnx, seal
from lightning_recipes.schema.section import Section

# How far rounding may move the outputs, as a share of their norm. Beyond it something has overflowed or collapsed.
_TOLERANCES = {"fp16": 0.05, "int8": 0.75}


class ExportOptions(Section):
    precision: Literal["fp32", "fp16", "int8"] | None = None
    """By default the model's own: fp32, or int8 for an int8 run."""
    opset: int = Field(default=18, ge=13)
    """The version of ONNX's operators."""
    calibration_images: PositiveInt = 256
    """The most training images that precision=int8 calibrates on."""


def is_export(path: Path) -> bool:
    """Whether `export` wrote this file. One that another tool has saved again fails its checksum."""
    if is_onnx(path):
        content = path.read_bytes()
        is_from_release_0_1 = seal(b"")[:8] not in content
        return PRODUCER.encode() in content[:64] and (is_from_release_0_1 or content[-16:] == seal(content[:-16]))
    verify_safetensors(path)
    with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
        return {"format_version", "input"} <= (file.metadata() or {}).keys()


def write_safetensors(model: Model, outputs: Outputs, options: ExportOptions) -> None:
    if options.precision == "int8":
        raise RecipeError("precision=int8 needs an .onnx file. For the integer weights alone, use `protect`.")
    for key in sorted(options.model_fields_set - {"precision"}):
        warn(f"{key} has no effect on a .safetensors file.")
    predictor = model.predictor()
    # Copies, since the format holds neither channels-last nor shared tensors.
    tensors = {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in predictor.plain_weights().items()}
    if options.precision == "fp16":
        tensors = {key: _halved(key, tensor) for key, tensor in tensors.items()}
    described = metadata(predictor.spec, predictor.onnx_form(), **predictor.spec.model_dump(include={"mean", "std"}))
    content = safetensors.torch.save(tensors, described | {CHECKSUM_KEY: str(checksum(tensors))})
    say(_written(outputs, content, model, options))


def _halved(key: str, tensor: Tensor) -> Tensor:
    half = tensor.half() if tensor.is_floating_point() else tensor
    if (half.isinf() & tensor.isfinite()).any():
        raise RecipeError(f"{key} holds numbers that are too large for precision=fp16. Nothing was written.")
    return half


def write_onnx(model: Model, data: ModelData, outputs: Outputs, options: ExportOptions) -> None:
    predictor, wanted = model.predictor(), options.precision
    if is_stored(model.network):
        if wanted in ("fp32", "fp16"):
            raise RecipeError(f"precision={wanted}: these weights are int8. Leave it out, or export the float run.")
        wanted = None
    if wanted == "fp16" and "16-mixed" in getattr(model.network, "unsafe_precisions", ()):
        raise RecipeError(
            "spandrel marks this network as unsafe in fp16, which it overflows. Leave out precision=fp16."
        )
    # A transformer's activations have rare large values, which ranges that are fixed in advance serve badly.
    calibrates = wanted == "int8" and not is_transformer(model.network)
    if not calibrates and "calibration_images" in options.model_fields_set:
        warn("calibration_images has no effect: it is for precision=int8 of a float network that is no transformer.")
    form, batches = predictor.onnx_form(), [examples(predictor.spec, count) for count in (1, 5)]
    photos = _calibration_images(data, options) if calibrates else []
    if photos and precision.suits_our_int8(predictor):
        predictor.network = precision.calibrated(predictor, photos)
        form, wanted = with_integers(predictor.onnx_form(), predictor.network), None
    graph = traced(predictor, form, options.opset)
    difference = checked_difference(graph.SerializeToString(), predictor, batches, form.tolerance)
    if wanted in _TOLERANCES:
        graph = precision.in_fp16(graph) if wanted == "fp16" else precision.in_int8(graph, photos)
        batches = [precision.as_input(images) for images in photos[:1]] or batches
        difference = checked_difference(graph.SerializeToString(), predictor, batches, _TOLERANCES[wanted])
    described: dict[str, object] = {
        "precision": options.precision or ("int8" if is_stored(model.network) else "fp32"),
        "run": run_record(model.config, model.facts, form, model.step),
    }
    if (reach := getattr(model.network, "reach", None)) is not None:
        described["reach"] = reach
    if (multiple := getattr(model.network, "size_multiple", 1)) > 1:
        described["size_multiple"] = multiple
    onnx.helper.set_model_props(graph, metadata(predictor.spec, form, **described))
    graph.producer_name, graph.producer_version = PRODUCER, __version__
    content = graph.SerializeToString()
    written = _written(outputs, content + seal(content), model, options)
    say(f"{written} onnxruntime's outputs are within {difference:.1e} of PyTorch's.")


def _calibration_images(data: ModelData, options: ExportOptions) -> list[Tensor]:
    if batches := data.training_images(options.calibration_images):
        return batches
    raise RecipeError("precision=int8 calibrates on training images, and there are none. Name them with data.root=DIR.")


def _written(outputs: Outputs, content: bytes, model: Model, options: ExportOptions) -> str:
    [target] = outputs.targets
    with outputs.writing(), atomic_file(target) as draft:
        draft.write_bytes(content)
    size = f"{len(content) / 1e6:,.1f} MB"
    if options.precision in _TOLERANCES and not is_stored(model.network):
        size += f", from {sum(tensor.nbytes for tensor in model.network.state_dict().values()) / 1e6:,.1f} MB in fp32"
    return f"Wrote {target} ({size})."
