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
from lightning_recipes.core.predictor import Predictor
from lightning_recipes.engine.opened_model import OpenedModel
from lightning_recipes.exporting import precision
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


def write_safetensors(opened: OpenedModel, outputs: Outputs, options: ExportOptions) -> None:
    if options.precision == "int8":
        raise RecipeError("precision=int8 needs an .onnx file. For the integer weights alone, use `protect`.")
    for key in sorted(options.model_fields_set - {"precision"}):
        warn(f"{key} has no effect on a .safetensors file.")
    predictor = _predictor(opened)
    # Copies, since the format holds neither channels-last nor shared tensors.
    tensors = {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in predictor.plain_weights().items()}
    if options.precision == "fp16":
        tensors = {key: _halved(key, tensor) for key, tensor in tensors.items()}
    described = metadata(predictor.spec, predictor.onnx_form(), **predictor.spec.model_dump(include={"mean", "std"}))
    content = safetensors.torch.save(tensors, described | {CHECKSUM_KEY: str(checksum(tensors))})
    say(_written(outputs, content, opened, options))


def _halved(key: str, tensor: Tensor) -> Tensor:
    half = tensor.half() if tensor.is_floating_point() else tensor
    if (half.isinf() & tensor.isfinite()).any():
        raise RecipeError(f"{key} holds numbers that are too large for precision=fp16. Nothing was written.")
    return half


def write_onnx(opened: OpenedModel, outputs: Outputs, options: ExportOptions) -> None:
    predictor, wanted = _predictor(opened), options.precision
    if is_stored(opened.network):
        if wanted in ("fp32", "fp16"):
            raise RecipeError(f"precision={wanted}: these weights are int8. Leave it out, or export the float run.")
        wanted = None
    if wanted == "fp16" and "16-mixed" in getattr(opened.network, "unsafe_precisions", ()):
        raise RecipeError(
            "spandrel marks this network as unsafe in fp16, which it overflows. Leave out precision=fp16."
        )
    # A transformer's activations have rare large values, which ranges that are fixed in advance serve badly.
    calibrates = wanted == "int8" and not is_transformer(opened.network)
    if not calibrates and "calibration_images" in options.model_fields_set:
        warn("calibration_images has no effect: it is for precision=int8 of a float network that is no transformer.")
    form, batches = predictor.onnx_form(), [examples(predictor.spec, count) for count in (1, 5)]
    photos = _calibration_images(opened, options) if calibrates else []
    if photos and precision.suits_our_int8(predictor):
        predictor.network = precision.calibrated(predictor, photos)
        form, wanted = with_integers(predictor.onnx_form(), predictor.network), None
    model = traced(predictor, form, options.opset)
    difference = checked_difference(model.SerializeToString(), predictor, batches, form.tolerance)
    if wanted in _TOLERANCES:
        model = precision.in_fp16(model) if wanted == "fp16" else precision.in_int8(model, photos)
        batches = [precision.as_input(images) for images in photos[:1]] or batches
        difference = checked_difference(model.SerializeToString(), predictor, batches, _TOLERANCES[wanted])
    described: dict[str, object] = {
        "precision": options.precision or ("int8" if is_stored(opened.network) else "fp32"),
        "run": run_record(opened.config, opened.facts, form, opened.model.step),
    }
    if (reach := getattr(opened.network, "reach", None)) is not None:
        described["reach"] = reach
    if (multiple := getattr(opened.network, "size_multiple", 1)) > 1:
        described["size_multiple"] = multiple
    onnx.helper.set_model_props(model, metadata(predictor.spec, form, **described))
    model.producer_name, model.producer_version = PRODUCER, __version__
    content = model.SerializeToString()
    written = _written(outputs, content + seal(content), opened, options)
    say(f"{written} onnxruntime's outputs are within {difference:.1e} of PyTorch's.")


def _predictor(opened: OpenedModel) -> Predictor:
    return opened.task.predictor(opened.network, opened.spec, opened.facts).eval()


def _calibration_images(opened: OpenedModel, options: ExportOptions) -> list[Tensor]:
    if batches := opened.training_images(options.calibration_images):
        return batches
    raise RecipeError("precision=int8 calibrates on training images, and there are none. Name them with data.root=DIR.")


def _written(outputs: Outputs, content: bytes, opened: OpenedModel, options: ExportOptions) -> str:
    [target] = outputs.targets
    with outputs.writing(), atomic_file(target) as draft:
        draft.write_bytes(content)
    size = f"{len(content) / 1e6:,.1f} MB"
    if options.precision in _TOLERANCES and not is_stored(opened.network):
        size += f", from {sum(tensor.nbytes for tensor in opened.network.state_dict().values()) / 1e6:,.1f} MB in fp32"
    return f"Wrote {target} ({size})."
