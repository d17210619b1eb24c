"""What an exported file says of itself."""

from typing import Any

from lightning_recipes.base.text import to_json
from lightning_recipes.core.facts import Facts
from lightning_recipes.core.predictor import OnnxForm
from lightning_recipes.networks.onnx_files import BUILT_IN_KEYS, FORMAT_VERSION, INPUT
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.schema.tasks import own_tasks

_SCORING_KEYS = {"recipe", "seed", "monitor", "data", "degrade", "scoring", "upscale"}


def metadata(spec: InputSpec, form: OnnxForm, **more: object) -> dict[str, str]:
    described = {"format_version": FORMAT_VERSION, "input": _convention(spec), **more}
    own = {key: value for key, value in form.metadata.items() if value is not None}
    return {key: to_json(value) for key, value in (described | own).items()}


def _convention(spec: InputSpec) -> dict[str, object]:
    """What a caller must do to an image. The graph does the rest."""
    color = "RGB" if spec.channels == 3 else "grey"
    pixels: dict[str, object] = {"name": INPUT, "dtype": "float32", "layout": "NCHW", "color": color, "range": [0, 1]}
    pixels |= {"pixel_range": spec.pixel_range} if spec.pixel_range else {}
    return pixels | spec.model_dump(include={"size", "resize", "crop_ratio", "interpolation"})


def run_record(config: RecipeConfig, facts: Facts, form: OnnxForm, step: int) -> dict[str, Any] | None:
    """What `evaluate` needs to score the file as it does the run. A task of the user's has none."""
    if config.task not in own_tasks():
        return None
    keys = config.model_dump(mode="json", include=_SCORING_KEYS)
    for section, name in (key.split(".") for key in BUILT_IN_KEYS):
        keys.get(section, {}).pop(name, None)
    # The list of training images can outweigh a small network, and the form's facts have keys of their own.
    left_out: Any = {"split": {"trained": {"marks"}}} | dict.fromkeys(form.metadata, True)
    kept = facts.model_dump(mode="json", exclude=left_out)
    if not config.data.root:
        kept["split"]["root"] = None
    return {"config": keys, "facts": kept, "step": step}
