"""The command line. It imports torch only once a command needs it."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any, NamedTuple, NoReturn

import lightning_recipes
from lightning_recipes.base.console import safe_streams
from lightning_recipes.base.errors import Interrupted, RecipeError, nearest
from lightning_recipes.base.system import keep_freed_memory

_MODEL = """MODEL is checkpoint=FILE_OR_RUN (a run folder means its best checkpoint), or recipe=NAME with
model.pretrained=true or init_from=FILE. Add trust=true for a file that names code you have not run.
overwrite=true lets the output replace a file that this command did not write, or that was edited since."""


class _Command(NamedTuple):
    summary: str
    usage: str
    text: str
    run: Callable[[dict[str, Any]], object]


def _list(values: dict[str, Any]) -> None:
    recipes = lightning_recipes.list_recipes()
    width = max(map(len, recipes))
    for name, line in recipes.items():
        print(f"{name:<{width}}  {line}")


def _take(values: dict[str, Any], *optional: str, required: Sequence[str] = ()) -> dict[str, Any]:
    """Remove a command's own arguments from the overrides."""
    from lightning_recipes.config.overrides import literal

    for key in required:
        if key not in values:
            raise RecipeError(f"{key}=PATH is required.")
    taken = {key: literal(values.pop(key)) for key in (*optional, *required) if key in values}
    for switch in taken.keys() & {"trust", "overwrite"}:
        taken[switch] = str(taken[switch]).lower() == "true"
    return taken


def _train(values: dict[str, Any]) -> bool:
    from lightning_recipes.config.checks import warn_of_idle
    from lightning_recipes.config.sweeping import asks_for_sweep

    if asks_for_sweep(values):
        from lightning_recipes.commands.sweep import sweep

        return sweep(values)
    # The config is checked first, so that a mistake in it does not wait for torch.
    arguments = _take(values, "trust")
    config = lightning_recipes.load_recipe(None, values, **arguments)
    warn_of_idle(values, config)
    lightning_recipes.train(config, **arguments)
    return True


def _function(name: str, *optional: str, required: Sequence[str] = ()) -> Callable[[dict[str, Any]], object]:
    """A command that is the Python function of the same name."""

    def run(values: dict[str, Any]) -> None:
        arguments = _take(values, *optional, "overwrite", required=required)
        getattr(lightning_recipes, name)(overrides=values, **arguments)

    return run


def _keys(values: dict[str, Any]) -> None:
    from lightning_recipes.commands.show import show_keys

    show_keys(values)


def _report(values: dict[str, Any]) -> None:
    runs, arguments = values.pop("runs"), _take(values, "output", "trust", "overwrite")
    lightning_recipes.report(*runs, **arguments)


_MODEL_KEYS = ("checkpoint", "recipe", "trust")
_COMMANDS = {
    "list": _Command("List the recipes", "", "Prints each recipe with a line on what it trains.", _list),
    "keys": _Command(
        "Show a recipe's keys",
        "recipe=NAME_OR_FILE [key=value ...]",
        "Prints each key with its value in the recipe and its meaning.",
        _keys,
    ),
    "train": _Command(
        "Train a recipe, resume a run, or sweep",
        "[-m] recipe=NAME_OR_FILE [key=value ...]",
        """  data.root=DIR          the data set
  data.batch_size=N      samples per optimizer step, over all devices
  model.name=NAME        resnet50 is torchvision's, timm/resnet18.a1_in1k is timm's
  model.pretrained=true  start from published weights; init_from=FILE starts from a file's
  optimizer.lr=X         the learning rate
  trainer.max_epochs=N   or any other argument of Lightning's Trainer, such as trainer.devices=2
  run_dir=DIR            where to write; by default a new folder under outputs/
  resume=RUN             continue a run, with no other key needed
  trust=true             resume a run that names code you have not run
  -m, --multirun         sweep over lists of values, as in optimizer.lr=0.1,0.01 or optimizer=sgd,adamw
  --config-dir DIR       a folder with your own options, groups and experiments
  --config-name NAME     a root config of yours in that folder
  --cfg job              print the config that would run; --package KEY prints a part of it
  --info defaults        show the files that it is composed of

`lightning-recipes keys recipe=NAME` shows all the keys.""",
        _train,
    ),
    "check": _Command(
        "Read a whole data set and list its problems",
        "recipe=NAME_OR_FILE data.root=DIR [output=FILE.csv] [key=value ...]",
        """Decodes every image that the recipe would read. Prints the class balance, and each unreadable file, empty
class, label without a file, file without a label and duplicate across splits, even if it was resized
or encoded again. Exits with 1 if there is one.

  output=FILE.csv  write each sample's path, label and split; the file can be edited, and used as data.root
  overwrite=true   replace a table that you have edited""",
        lambda values: not lightning_recipes.check(**_take(values, "output", "overwrite"), overrides=values).problems,
    ),
    "audit": _Command(
        "Find wrong labels, near-duplicates and outliers",
        "data.root=DIR output=DIR [recipe=NAME | checkpoint=FILE_OR_RUN] [key=value ...]",
        """Looks at all splits of classification data through a network's features, and changes nothing. Writes
report.html, labels.csv (likeliest error first), duplicates.csv, outliers.csv and groups.csv.

  recipe=NAME             whose pretrained network gives the features; by default finetune_frozen
  checkpoint=FILE_OR_RUN  use a run's network instead, and by default its data
  data.group_by=KEY       images that must not vouch for each other's labels, such as a patient's
  data.multi_label=true   an image may have several labels
  data.folds=N            of the cross-validation that judges the labels; by default 5
  data.split_seed=N       picks those folds
  overwrite=true          replace tables that you have edited
  trust=true              for a checkpoint that names code you have not run""",
        _function("audit", *_MODEL_KEYS, required=("output",)),
    ),
    "pack": _Command(
        "Write a data set in a form that loads fast",
        "input=DIR output=DIR [key=value ...]",
        """Makes a Caffe2 database of each set of any classification or re-ID layout. Use the output as data.root.
The images keep their bytes unless one of the first two keys is given.

  max_side=N            shrink each image whose longer side is above N
  decoded=true          store pixels, which load fastest and take several times the space
  quality=N             of the JPEGs that max_side shrinks
  skip_unreadable=true  leave out images that are corrupt or missing
  pixel_range=[LOW,HIGH]  the stored values that mean black and white; converts to 8 bits
  image_column=NAME, label_column=NAME, split_column=NAME, camera_column=NAME, pattern=GLOB, leave_out=[...],
  multi_label=true, minus_one=...  how to read the data, as the data.* keys of those names say
  group_by=COLUMN       a column of shards or of another table that the pack is to keep
  closed_set=true       re-identification: val and test show the training identities
  overwrite=true        replace an earlier pack
  workers=N             processes; by default one per core
  task=NAME             whose layouts the input is read by, where the wrong one is recognised""",
        _function("pack", required=("input", "output")),
    ),
    "evaluate": _Command(
        "Score a model",
        "MODEL [split=val|test] [output=FILE.json] [predictions=FILE.csv] [data.root=DIR] [key=value ...]",
        f"""`output` gets the scores, and `predictions` a row for each image. The checkpoint may also be an exported
.onnx file, or protected int8 weights.

{_MODEL}""",
        _function("evaluate", *_MODEL_KEYS, "split", "output", "predictions"),
    ),
    "predict": _Command(
        "Write a model's predictions for an image or a folder",
        "MODEL input=FILE_OR_DIR output=PATH [key=value ...]",
        f"""  top_k=N                    the classes or matches to list for each image
  data.skip_unreadable=true  leave out images that cannot be read

For a classifier:
  min_precision=X            abstain below the score from which this share of validation answers was right
  false_reject=X             abstain on unfamiliar images, at the cost of this share of familiar ones
  min_recall=X negative=C    flag enough images to catch this share of those that are not of class C
  heatmaps=DIR               write a map of what spoke for each image's label
  embeddings=true            write each image's features to the folder `output`, in place of labels

Re-identification writes a gallery of embeddings to the folder `output`. Its input may also be a label file.
  append=true                add to that gallery, and drop none of its images
  gallery=SAVED|DIR|FILE     write matches instead, from a saved gallery, a folder of images or a label file
  per_identity=true          list each identity once, by its best image
  false_accept=X             mark matches as accepted so that this share of strangers get one
  calibration=FILE.json      take that threshold from an output of evaluate, not from the gallery or the run

An upscaler writes images.
  scale=N                    resize each to N times its input
Its other keys, such as upscale.tile=N, are listed by `lightning-recipes keys recipe=sr_photo`.

{_MODEL}""",
        _function("predict", *_MODEL_KEYS, required=("input", "output")),
    ),
    "export": _Command(
        "Write a model as ONNX, checked against PyTorch, or as safetensors",
        "MODEL output=FILE.onnx|FILE.safetensors [key=value ...]",
        f"""Prints the file's size and, where there is validation data, its scores beside the original's.

  precision=fp32|fp16|int8     by default fp32, or int8 for an int8 run
  opset=N                      the version of ONNX's operators; by default 18
  calibration_images=N         the most training images that int8 calibrates on; by default 256
  data.root=DIR                the data to calibrate and score on; by default the run's
  trainer.limit_val_batches=N  score fewer batches, or with 0 none

{_MODEL}""",
        _function("export", *_MODEL_KEYS, required=("output",)),
    ),
    "protect": _Command(
        "Write a classifier's int8 weights with error correction in place",
        "MODEL output=FILE [data.root=DIR] [calibration_images=N] [key=value ...]",
        f"""Weights from WOT or ADMM are written as they are; others are fitted with no training. Training images
calibrate the activations, and a validation set gives the accuracy before and after.

{_MODEL}""",
        _function("protect", *_MODEL_KEYS, required=("output",)),
    ),
    "faults": _Command(
        "Measure a classifier's accuracy under random bit flips",
        "MODEL output=DIR [data.root=DIR] [key=value ...]",
        f"""  rates=[X,...]      the chances that a stored bit flips
  repeats=N          trials at each rate; seed=N picks their flips
  schemes=[A,...]    of none, parity, secded and in_place
  calibration_images=N  the most training images that a float network is calibrated on

{_MODEL}""",
        _function("faults", *_MODEL_KEYS, required=("output",)),
    ),
    "report": _Command(
        "Write the page of a run, of several, or of a sweep",
        "RUN ... [output=FILE.html] [overwrite=true] [trust=true]",
        "The page works offline. By default it is report.html in the one folder given, or else in the current folder.",
        _report,
    ),
}


def _help(name: str | None) -> str:
    if name is not None:
        command = _COMMANDS[name]
        return f"usage: lightning-recipes {name} {command.usage}\n\n{command.summary}.\n\n{command.text}"
    lines = "\n".join(f"  {name:<10}{command.summary}" for name, command in _COMMANDS.items())
    return f"usage: lightning-recipes COMMAND [key=value ...]\n\n{lines}\n\nEach command has --help."


def _groups(folders: list[str]) -> str:
    from lightning_recipes.config.files import list_groups

    groups = list_groups(*map(Path, folders))
    width = max(map(len, groups)) + 4
    lines = (
        fill(", ".join(options), 116, initial_indent=f"  {group}".ljust(width), subsequent_indent=" " * width)
        for group, options in groups.items()
    )
    return "\n".join(["Groups, chosen as in optimizer=adamw:", *lines])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RecipeError(f"{message[0].upper()}{message[1:]}; see --help.")


def _flags(name: str, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Hydra's flags, and the words that are left."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", action="append", default=[])
    parser.add_argument("--config-name", "-cn")
    if name == "train":
        parser.add_argument("--multirun", "-m", action="store_true")
        parser.add_argument("--cfg", "-c")
        parser.add_argument("--resolve", action="store_true")
        parser.add_argument("--package", "-p")
        parser.add_argument("--info", "-i", nargs="?", const="all")
        parser.add_argument("--shell-completion", "-sc", action="store_true")
    flags, words = parser.parse_known_args(arguments)
    if unknown := [word for word in words if word.startswith("-")]:
        raise RecipeError(f"Unknown option {unknown[0]}. Settings have the form key=value; see --help.")
    if "=" in (getattr(flags, "info", None) or ""):
        flags.info, words = "all", [flags.info, *words]
    return flags, words


def _values(name: str, flags: argparse.Namespace, words: list[str]) -> dict[str, Any]:
    from lightning_recipes.config.overrides import RawOverride, as_mapping, search_places

    # Only `report` takes bare paths, and a path may hold an equals sign.
    runs = [word for word in words if name == "report" and not word.startswith(("output=", "trust=", "overwrite="))]
    values = as_mapping(word for word in words if word not in runs)
    if name == "report":
        values["runs"] = runs
    if folders := [*flags.config_dir, *search_places(values)]:
        values["hydra.searchpath"] = search_places({"hydra.searchpath": folders})
    if flags.config_name:
        values["hydra.job.config_name"] = flags.config_name
    if getattr(flags, "multirun", False):
        values["hydra.mode"] = RawOverride("MULTIRUN")
    return values


def _shows(flags: argparse.Namespace, words: list[str]) -> bool:
    """Carry out a flag that prints in place of training. Returns whether there was one."""
    if (flags.resolve or flags.package) and not flags.cfg:
        raise RecipeError("--resolve and --package go with --cfg job.")
    if not (flags.cfg or flags.info or flags.shell_completion):
        return False
    from lightning_recipes.commands import show

    if flags.shell_completion:
        show.complete(words)
    elif flags.cfg:
        show.show_config(_values("train", flags, words), flags.cfg, flags.package)
    else:
        show.show_info(_values("train", flags, words), flags.info)
    return True


def _dispatch(arguments: list[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(lightning_recipes.__version__ if name == "--version" else _help(None))
        return 0
    if name not in _COMMANDS:
        raise RecipeError(f"Unknown command {name}.{nearest(name, _COMMANDS)} The commands are {', '.join(_COMMANDS)}.")
    flags, words = _flags(name, rest)
    if flags.help:
        print(_help(name) + (f"\n\n{_groups(flags.config_dir)}" if name == "train" else ""))
        return 0
    if name == "list":
        _list({})
        return 0
    if name == "train" and _shows(flags, words):
        return 0
    keep_freed_memory()
    # A command may return False, to fail after it has said why.
    return 1 if _COMMANDS[name].run(_values(name, flags, words)) is False else 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    with safe_streams():
        return _status(list(sys.argv[1:] if arguments is None else arguments))


def _status(arguments: list[str]) -> int:
    try:
        return _dispatch(arguments)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 75  # EX_TEMPFAIL: try again.
    except RecipeError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
