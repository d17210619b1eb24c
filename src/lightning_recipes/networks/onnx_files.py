"""An exported ONNX file, opened so that onnxruntime runs in its network's place."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.errors import Damaged, RecipeError, first_line, refuse_newer
from lightning_recipes.networks.checkpoints import Checkpoint, Description
from lightning_recipes.schema.limits import check_extent
from lightning_recipes.schema.spec import InputSpec

FORMAT_VERSION = 1
INPUT = "images"
PRODUCER = "lightning-recipes"
BUILT_IN_KEYS = (
    "data.image_size",
    "data.mean",
    "data.std",
    "data.channels",
    "data.scale",
    "scoring.flip",
    "scoring.shift",
)
"""The keys whose effect is part of the graph."""

_TASK_OF_OUTPUT = {"logits": "classification", "embeddings": "reid", "upscaled": "super_resolution"}
_SEAL = re.compile(rb"2\x0ecrc32 [0-9a-f]{8}")
_INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
_MOST_IMAGES = 32  # onnxruntime is slower on more at once, and takes far more memory.


class ForeignOnnx(RecipeError):
    """An ONNX file that `export` did not write."""


class OnnxNetwork(nn.Module):
    """Maps floats in [0, 1] to the graph's first output. It computes on the CPU, wherever its input is."""

    def __init__(self, content: bytes, reach: int | None = None, size_multiple: int = 1) -> None:
        super().__init__()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        # Its idle threads would otherwise keep the cores from the loader's workers.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no other base.
            raise _cannot_run(error) from error
        self.crc32, self.reach, self.size_multiple = zlib.crc32(content), reach, size_multiple
        # Ranges that are measured as the graph runs span a batch, and no image's result should depend on others.
        self.batch_size = 1 if b"DynamicQuantizeLinear" in content else _MOST_IMAGES
        self.input: Any = next(iter(self.session.get_inputs()), None)
        if self.input is None or self.input.type not in _INPUT_TYPES:
            raise RecipeError("The ONNX graph takes no image as float32 or float16.")
        if self.input.shape[:1] == [1]:
            self.batch_size = 1

    def extra_repr(self) -> str:
        return f"crc32={self.crc32}"

    def forward(self, images: Tensor) -> Tensor:
        return self.all_outputs(images)[0]

    def all_outputs(self, images: Tensor) -> list[Tensor]:
        parts = images.detach().to("cpu", _INPUT_TYPES[self.input.type]).contiguous().split(self.batch_size)
        try:
            results = [self.session.run(None, {self.input.name: part.numpy()}) for part in parts]
        except Exception as error:
            raise _cannot_run(error) from error
        outputs = (torch.cat([*map(torch.from_numpy, each)]) for each in zip(*results, strict=True))
        return [(each.float() if each.is_floating_point() else each).to(images.device) for each in outputs]


def _cannot_run(error: Exception) -> RecipeError:
    return RecipeError(f"onnxruntime cannot run the exported network: {first_line(error)}")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def seal(content: bytes) -> bytes:
    """Returns the checksum that ends a file, as the model's `doc_string`.

    A tool that saves the model again moves that field forward, so a graph that was changed on purpose is not checked.
    """
    return b"2\x0ecrc32 %08x" % zlib.crc32(content)


def read_graph(path: Path) -> tuple[Any, bytes]:
    """Returns the model and its bytes, with all its weights inside, so that onnxruntime opens no other file."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        content = path.read_bytes()
        if _SEAL.fullmatch(content[-16:]) and seal(content[:-16]) != content[-16:]:
            raise Damaged(f"{path} is damaged: its checksum does not match. Export it again.")
        model = onnx.load_model_from_string(content)
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        raise Damaged(f"{path} is cut off or damaged, or is not an ONNX file.") from None
    outside = [tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL]
    for tensor in outside:
        _take_in(tensor, path)
    return model, model.SerializeToString() if outside else content


def _tensors(message: Any) -> Iterator[Any]:
    """Yields every tensor of a model, wherever it lies: in attributes, subgraphs and functions too."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        for part in ([value] if hasattr(value, "ListFields") else value) if field.message_type else ():
            yield from _tensors(part)


def _take_in(tensor: Any, path: Path) -> None:
    """Reads external data only from a file that is named after the model, since a graph could output any file."""
    from onnx.checker import ValidationError
    from onnx.external_data_helper import load_external_data_for_tensor

    own = (f"{path.name}.data", f"{path.name}_data", f"{path.stem}.data")
    for name in (entry.value for entry in tensor.external_data if entry.key == "location" and entry.value not in own):
        raise RecipeError(
            f"{path} has weights in another file, {name}, and only {own[0]} beside it is read. If you trust it, "
            "join the two with onnx.save(onnx.load(FILE), NEW_FILE)."
        )
    try:
        load_external_data_for_tensor(tensor, str(path.parent))
    except (ValidationError, OSError, ValueError, RuntimeError) as error:
        raise RecipeError(f"Cannot read the weights beside {path}: {first_line(error)}") from None
    tensor.data_location = tensor.DEFAULT
    tensor.ClearField("external_data")


def read_onnx(path: Path) -> Checkpoint:
    """The checkpoint has no weights, and a `network` that needs none."""
    model, content = read_graph(path)
    metadata = {}
    for entry in model.metadata_props:
        with suppress(ValueError):  # Other tools add plain text.
            metadata[entry.key] = json.loads(entry.value)
    if not {"format_version", "input"} <= metadata.keys():
        raise ForeignOnnx(
            f"{path} lacks the metadata that `export` writes and is no upscaler, so its input and task are unknown."
        )
    try:
        refuse_newer(path, metadata["format_version"], FORMAT_VERSION)
        description = _description(path, metadata, model.graph.output[0].name)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError):
        raise Damaged(f"{path} is damaged: its metadata is incomplete.") from None
    network = partial(OnnxNetwork, content, metadata.get("reach"), metadata.get("size_multiple", 1))
    return Checkpoint(path, description, {}, network=network)


def _description(path: Path, metadata: dict[str, Any], output: str) -> Description:
    if output not in _TASK_OF_OUTPUT or metadata.get("run", {}) is None:
        raise RecipeError(f"{path} is of a task of your own. Run it with onnxruntime, or give its checkpoint.")
    task, needs = _TASK_OF_OUTPUT[output], metadata["input"]
    run = metadata.get("run", {"config": {}, "facts": {}})  # Release 0.1 wrote none.
    check_extent(run["config"], f"The config in {path}")
    channels = 3 if needs["color"] == "RGB" else 1
    known = {key: needs[key] for key in needs.keys() & InputSpec.model_fields.keys()}
    spec = InputSpec(**known, channels=channels, mean=(0,) * channels, std=(1,) * channels)
    # A task wants its network's name. This one is never built.
    config = run["config"] | {"task": task, "model": {"name": "bicubic" if spec.size is None else "resnet18"}}
    if "scale" in metadata:
        config["data"] = config.get("data", {}) | {"scale": metadata["scale"], "channels": channels}
    if task == "reid":
        config["scoring"] = config.get("scoring", {}) | {"flip": False}
    # Facts that a deployment needs, such as the classes, stand among the metadata under their own names.
    return Description(config=config, spec=spec, facts=metadata | run["facts"], step=run.get("step", 0))
