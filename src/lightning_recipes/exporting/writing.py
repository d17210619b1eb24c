"""Writing a model as ONNX or as safetensors, with its metadata, and scoring the file beside the original."""

import copy
from pathlib import Path
from textwrap import indent
from typing import Any, Literal

import onnx
import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from lightning_recipes import __version__
from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.console import format_score, say, text_table, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.base.system import shell_word
from lightning_recipes.base.text import to_json
from lightning_recipes.core.facts import Facts, without_training_images
from lightning_recipes.core.predictor import OnnxForm
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.models import Model, open_model
from lightning_recipes.engine.process import quiet_lightning, translate_errors
from lightning_recipes.exporting import graphs
from lightning_recipes.exporting.data import ModelData
from lightning_recipes.int8.layers import is_stored
from lightning_recipes.int8.predictor import with_integers
from lightning_recipes.networks.checkpoints import CHECKSUM_KEY, checksum, verify_safetensors
from lightning_recipes.networks.layers import is_transformer
from lightning_recipes.networks.onnx_files import BUILT_IN_KEYS, FORMAT_VERSION, INPUT, PRODUCER, is_onnx, seal
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import Section
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.schema.tasks import own_tasks

# How far rounding may move the outputs, as a share of their norm. Beyond it something has overflowed or collapsed.
_TOLERANCES = {"fp16": 0.05, "int8": 0.75}
_SCORING_KEYS = {"recipe", "seed", "monitor", "data", "degrade", "scoring", "upscale"}
_TRAINING_PATHS = ("data.unlabelled_root", "data.preview_root")
_NOTABLE_SHARE, _NOTABLE_DECIBELS = 0.02, 0.1
_MANY_IMAGES = 5_000


class ExportOptions(Section):
    precision: Literal["fp32", "fp16", "int8"] | None = None
    """It is by default the model's own: fp32, or int8 for an int8 run."""
    opset: int = Field(default=18, ge=13)
    """The version of ONNX's operators."""
    calibration_images: PositiveInt = 256
    """The most training images that precision=int8 calibrates on."""


def is_export(path: Path) -> bool:
    """Tell whether `export` wrote this file. One that another tool has saved again fails its checksum."""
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
    say(_write(outputs, content, model, options))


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
    form, batches = predictor.onnx_form(), [graphs.example_images(predictor.spec, count) for count in (1, 5)]
    photos = _calibration_images(data, options) if calibrates else []
    if photos and graphs.suits_our_int8(predictor):
        predictor.network = graphs.calibrated(predictor, photos)
        form, wanted = with_integers(predictor.onnx_form(), predictor.network), None
    graph = graphs.trace(predictor, form, options.opset)
    # Ranges that were measured on photos suit nothing else.
    batches = [*map(graphs.as_input, photos[:1])] or batches
    advice = _int8_training(model) if calibrates else ""
    precision = options.precision or ("int8" if is_stored(model.network) else "fp32")
    if precision != "fp32":  # Rounding would hide a wrong graph, so it is checked before too.
        graphs.checked_difference(graph.SerializeToString(), predictor, batches, form.tolerance, advice)
    if wanted in _TOLERANCES:
        graph = graphs.to_fp16(graph) if wanted == "fp16" else graphs.to_int8(graph, photos)
    graph, tolerance = graphs.portable(graph), _TOLERANCES.get(precision, form.tolerance)
    difference = graphs.checked_difference(graph.SerializeToString(), predictor, batches, tolerance, advice)
    described: dict[str, object] = {
        "precision": precision,
        "run": run_record(model.config, model.facts, form, model.step),
    }
    if (reach := getattr(model.network, "reach", None)) is not None:
        described["reach"] = reach
    if (multiple := getattr(model.network, "size_multiple", 1)) > 1:
        described["size_multiple"] = multiple
    onnx.helper.set_model_props(graph, metadata(predictor.spec, form, **described))
    graph.producer_name, graph.producer_version = PRODUCER, __version__
    content = graph.SerializeToString()
    written = _write(outputs, content + seal(content), model, options)
    say(f"{written} onnxruntime's outputs are within {difference:.1e} of PyTorch's.")


def _calibration_images(data: ModelData, options: ExportOptions) -> list[Tensor]:
    if batches := data.training_images(options.calibration_images):
        return batches
    raise RecipeError("precision=int8 calibrates on training images, and there are none. Name them with data.root=DIR.")


def _write(outputs: Outputs, content: bytes, model: Model, options: ExportOptions) -> str:
    [target] = outputs.targets
    with outputs.writing(), atomic_file(target) as draft:
        draft.write_bytes(content)
    size = f"{len(content) / 1e6:,.1f} MB"
    if options.precision in _TOLERANCES and not is_stored(model.network):
        size += f", from {sum(tensor.nbytes for tensor in model.network.state_dict().values()) / 1e6:,.1f} MB in fp32"
    return f"Wrote {target} ({size})."


def metadata(spec: InputSpec, form: OnnxForm, **more: object) -> dict[str, str]:
    described = {"format_version": FORMAT_VERSION, "input": _convention(spec), **more}
    own = {key: value for key, value in form.metadata.items() if value is not None}
    return {key: to_json(value) for key, value in (described | own).items()}


def _convention(spec: InputSpec) -> dict[str, object]:
    """Describe what a caller must do to an image. The graph does the rest."""
    color = "RGB" if spec.channels == 3 else "grey"
    pixels: dict[str, object] = {"name": INPUT, "dtype": "float32", "layout": "NCHW", "color": color, "range": [0, 1]}
    pixels |= {"pixel_range": spec.pixel_range} if spec.pixel_range else {}
    return pixels | spec.model_dump(include={"size", "resize", "crop_ratio", "interpolation"})


def run_record(config: RecipeConfig, facts: Facts, form: OnnxForm, step: int) -> dict[str, Any] | None:
    """Return what `evaluate` needs to score the file as it does the run. A task of the user's has none."""
    if config.task not in own_tasks():
        return None
    keys = config.model_dump(mode="json", include=_SCORING_KEYS)
    for section, name in (key.split(".") for key in (*BUILT_IN_KEYS, *_TRAINING_PATHS)):
        keys.get(section, {}).pop(name, None)
    kept = without_training_images(facts, *form.metadata)  # The form's facts have keys of their own.
    if not config.data.root:
        kept["split"]["root"] = None
    return {"config": keys, "facts": kept, "step": step}


def compare_scores(model: Model, data: ModelData, target: Path, options: ExportOptions) -> None:
    """Prints both scores. The file is written already, so data that the command did not name cannot make it fail."""
    try:
        if model.config.task in own_tasks() and data.can_score:
            with quiet_lightning(), translate_errors():
                _compare(model, data.datamodule, target, options)
    except RecipeError as error:
        if data.is_named:
            raise
        warn(f"The file was not scored: {error}")


def _compare(model: Model, data: Any, target: Path, options: ExportOptions) -> None:
    from lightning_recipes.engine.trainer import score  # Lightning is slow to import, and there may be no data.

    def scores(of: Model, network: nn.Module) -> dict[str, float]:
        module = of.task.module(network, of.spec, of.facts, training=False)
        return score(module, data, model.config, choose_hardware(model.config.trainer), "val")

    if (count := sum(map(len, data.scored_sets["val"]))) > _MANY_IMAGES:
        say(f"Scoring it on {count:,} images. trainer.limit_val_batches=N scores fewer, and 0 none.")
    before = scores(model, model.network)
    if is_onnx(target):
        exported = open_model(target, None, {}, trust=True)
        after = scores(exported, exported.network)
    else:
        after = scores(model, copy.deepcopy(model.network).half().float())
    names = [name for name in before if name in after and not name.endswith("/count")]
    rows = [[name, format_score(before[name]), format_score(after[name])] for name in names]
    say(indent(text_table([["", "original", target.name], *rows]), "  "))
    metric = model.task.monitor_for(data).rpartition("/")[2]
    main = next((name for name in names if name.rpartition("/")[2] == metric), None)
    if main and model.task.direction(main) == "max":
        allowed = _NOTABLE_DECIBELS if metric.startswith("psnr") else _NOTABLE_SHARE * before[main]
        if after[main] < before[main] - allowed:
            advice = _int8_training(model) if options.precision == "int8" else ""
            warn(f"The file's {main} is well below the original's. A higher `precision` loses less.{advice}")


def _int8_training(model: Model) -> str:
    """Returns a sentence with the command that trains this model in int8, with its teacher, if that can be done."""
    if not (model.checkpoint and model.config.task == "classification") or model.facts.multi_label:
        return ""
    if is_transformer(model.network) or not graphs.suits_our_int8(model.predictor()):
        return ""
    teacher = model.checkpoint.description.config.get("teacher") or {}
    keys = {"recipe": "distill_int8" if teacher else "imagenet_qat", "init_from": model.checkpoint.path}
    keys |= {
        f"teacher.{key}": teacher[key] for key in ("checkpoint", "name", "_target_", "init_from") if teacher.get(key)
    }
    keys |= {f"teacher.args.{key}": to_json(value) for key, value in teacher.get("args", {}).items()}
    keys |= {"teacher.pretrained": teacher["pretrained"]} if teacher.get("name") else {}
    words = " ".join(shell_word(f"{key}={value}") for key, value in keys.items())
    return f" To lose less in int8, train in it and export that run:\n  lightning-recipes train {words}"
