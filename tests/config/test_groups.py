"""Hydra composes: groups, defaults lists and the user's own folder."""

import inspect
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import pytorch_lightning as pl
import yaml
from omegaconf import Container, DictConfig, ListConfig, OmegaConf

from lightning_recipes import RecipeError, list_recipes, load_recipe
from lightning_recipes.config.checks import TRAINER_ARGUMENTS
from lightning_recipes.config.files import list_groups
from lightning_recipes.config.interpolation import resolve
from lightning_recipes.config.merge import escape
from lightning_recipes.config.overrides import flatten
from lightning_recipes.core.optimization import optimizer_call


def plain_hydra(*overrides):
    with hydra.initialize(version_base="1.3"):
        return hydra.compose("train", list(overrides))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def ours(*overrides):
    return load_recipe(None, ["hydra.searchpath=[file://conf]", *overrides] if Path("conf").is_dir() else overrides)


def options_that_trigger_no_rule(config):
    """Those of another task are left out too, and so are those that choose another component or length."""
    for group, options in list_groups().items():
        for option in options if group != "recipe" else ():
            if group in ("optimizer", "schedule") and option != getattr(config, group).name:
                continue
            if (group == "model" and option != config.model.name) or option == "profile":
                continue
            tasks = {
                "div2k": ["super_resolution"],
                "market1501": ["reid"],
                "shift_erase": ["classification", "int8", "reid"],
            }
            if group not in ("data", "augment") or config.task in tasks.get(option, ["classification", "int8"]):
                yield group, option


@pytest.mark.parametrize("recipe", list_recipes())
def test_each_value_of_plain_hydra_is_ours(recipe):
    options = list(options_that_trigger_no_rule(load_recipe(recipe)))
    for choices in ({}, dict(random.Random(recipe).sample(options, 6))):
        overrides = [f"recipe={recipe}", *(f"{group}={option}" for group, option in choices.items())]
        found = flatten(load_recipe(None, overrides).model_dump(mode="json"))
        expected = flatten(OmegaConf.to_container(plain_hydra(*overrides)))
        expected |= {"trainer.precision": "32-true"} if expected.get("trainer.precision") == 32 else {}
        assert {key: found[key] for key in expected} == expected, overrides


def test_a_group_wins_over_the_recipe_and_a_key_over_both():
    config = ours("optimizer.weight_decay=0.3", "optimizer=adamw", "schedule=cosine", "recipe=imagenet_resnet")
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.weight_decay) == ("adamw", 1e-3, 0.3)
    assert (config.optimizer.model_extra, config.schedule.name, config.schedule.period) == ({}, "cosine", None)
    assert ours("recipe=imagenet_mixup", "augment=basic").augment == load_recipe("imagenet_resnet").augment
    both = load_recipe("demo_sr", {"callbacks": ["early_stopping", "lr_finder"], "optimizer": "muon"})
    assert (list(both.callbacks), both.optimizer.name) == (["early_stopping", "lr_finder"], "muon")
    assert ours("recipe=demo_classify", "model@teacher=resnet50").teacher.name == "resnet50"


def test_a_folder_adds_options_groups_and_experiments():
    write(
        {
            "conf/optimizer/slow.yaml": "defaults: [adamw]\nlr: 1e-5",
            "conf/recipe/mine.yaml": "defaults: [demo_classify, _self_]\nseed: 4",
            "conf/machine/lab.yaml": "data: {workers: 3}",
            "conf/size/tiny.yaml": "# @package data\nimage_size: 9",
            "conf/experiment/e1.yaml": "# @package _global_\ndefaults:\n- /size: tiny\n- optional /size@ema: none\n"
            "- override /recipe: mine\n- override /optimizer: slow\n- override /logger: [wandb, mlflow]\n"
            "optimizer: {weight_decay: 0.2}\ntrainer: {max_epochs: 20}",
        }
    )
    config = ours("+experiment=e1", "machine=lab")
    assert (config.recipe, config.seed, config.data.workers, config.data.image_size) == ("mine", 4, 3, 9)
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.weight_decay) == ("adamw", 1e-5, 0.2)
    assert (list(config.logger), config.schedule.warmup) == (["wandb", "mlflow"], 2)
    assert ours("experiment=e1", "optimizer=sgd", "~size").optimizer.name == "sgd"
    assert ours("experiment=e1", "~size").data.image_size == 16


@pytest.mark.parametrize(
    ("defaults", "name", "rate"),
    [
        ("[demo_classify, _self_]", "sgd", 0.5),
        ("[_self_, demo_classify]", "sgd", 0.1),
        ("[demo_classify, /optimizer: adamw, _self_]", "adamw", 0.5),
        ("[demo_classify, _self_, /optimizer: adamw]", "adamw", 1e-3),
        ("[demo_classify, override /optimizer: adamw]", "adamw", 0.5),
        ("[demo_classify, _self_, override /optimizer: adamw]", "adamw", 0.5),
        ("[demo_classify, optional /optimizer: adamw]", "adamw", 0.5),
        ("[demo_classify, optional /optimizer: absent]", "sgd", 0.5),
    ],
)
def test_a_recipes_defaults_list_means_what_it_does_in_hydra(defaults, name, rate):
    write({"mine.yaml": f"defaults: {defaults}\noptimizer: {{lr: 0.5}}"})
    config = load_recipe("mine.yaml")
    assert (config.recipe, config.optimizer.name, config.optimizer.lr) == ("mine", name, rate)
    assert load_recipe("mine.yaml", ["optimizer=lamb"]).optimizer.lr == 0.0032


def test_a_later_choice_replaces_a_recipes():
    write(
        {
            "base.yaml": "defaults: [demo_classify, /logger: wandb]",
            "mine.yaml": "defaults: [base, override /logger: mlflow]",
        }
    )
    assert list(load_recipe("base.yaml").logger) == ["wandb"]
    assert (
        list(load_recipe("mine.yaml").logger) == list(load_recipe("base.yaml", ["logger=mlflow"]).logger) == ["mlflow"]
    )
    assert load_recipe("base.yaml", ["logger=null"]).logger == {}


def test_files_by_path_keep_their_released_form():
    write({"my (1)/né.yaml": "data: {workers: 5}", "log.yml": "logger: {x: {_target_: a.B}}", "o.yaml": "name: adam"})
    config = ours("recipe=demo_classify", "machine=my (1)/né.yaml", "logger=log.yml", "optimizer=o")
    assert (config.data.workers, config.logger["x"].target, config.optimizer.name) == (5, "a.B", "adam")


def test_a_root_config_of_ones_own():
    write({"conf/root.yaml": "defaults: [train, _self_, override recipe: demo_sr]\nseed: 3"})
    config = ours("hydra.job.config_name=root", "optimizer=sgd")
    assert (config.task, config.seed, config.optimizer.name) == ("super_resolution", 3, "sgd")


def test_hydras_folder_and_resolvers(tmp_path):
    config = ours(
        "recipe=demo_classify",
        "optimizer=adamw",
        "hydra.run.dir=out/${now:%Y}/${hydra:runtime.choices.optimizer}_${optimizer.lr}",
        "model.args.note=${hydra:runtime.output_dir}",
    )
    assert config.run_dir == config.model.args["note"] == str(tmp_path / f"out/{time.strftime('%Y')}/adamw_0.001")
    config = ours("recipe=demo_classify", "data.root=${hydra:runtime.cwd}/photos")
    assert (config.data.root, config.run_dir) == (str(tmp_path / "photos"), None)


def test_a_stored_config_stays_data_beneath_a_group():
    stored = load_recipe("demo_classify")
    stored.recipe = "${oc.env:NOT_SET}"
    assert load_recipe(stored, ["machine=cpu"]).recipe == "${oc.env:NOT_SET}"


@pytest.mark.parametrize(
    ("text", "override", "words"),
    [
        ("", "optimizer=adamww", "Unknown optimizer adamww. Did you mean adamw"),
        ("", "model=vgg", "For any network, set model.name"),
        ("", "optimizer=sgd,adam", "add -m"),
        ("", "machine=absent.yaml", "machine file absent.yaml does not exist"),
        ("", "hydra.searchpath=[absent]", "config folder .*absent does not exist"),
        ("", "hydra.job.config_name=absent", "Unknown config absent"),
        ("", "optimizer.momentun=0.5", "Did you mean momentum"),
        ("", "seed=???", "seed is required"),
        (", /optimizer: adamww", "seed=1", "Unknown optimizer adamww, named in .*mine.yaml. Did you mean adamw"),
        (", imagenet_resnt", "seed=1", "Did you mean imagenet_resnet"),
        (", _self_, _self_", "seed=1", "Duplicate _self_ defined in /.*mine.yaml"),
        (", {a: b, c: d}", "seed=1", "Too many keys"),
    ],
)
def test_a_mistake_gets_one_line(text, override, words):
    write({"mine.yaml": f"defaults: [demo_classify{text}]"})
    with pytest.raises(RecipeError, match=words) as caught:
        ours("recipe=mine.yaml", override)
    assert "\n" not in str(caught.value)


MULTIPLYING = {
    "text": "${model.args.kN}" * 9,
    "lists": str(["${model.args.kN}"] * 9),
    "relative": "${.kN}" * 9,
    "selected": "${oc.select:model.args.kN}" * 9,
    "named by another": "${model.args.${oc.decode:kN}}" * 9,
}


@pytest.mark.parametrize("form", ["text", *(pytest.param(form, marks=pytest.mark.slow) for form in [*MULTIPLYING][1:])])
def test_interpolations_that_multiply_are_refused(form):
    levels = "".join(f"    k{n + 1}: {MULTIPLYING[form].replace('N', str(n))}\n" for n in range(12))
    write({"mine.yaml": f"defaults: [demo_classify]\nmodel:\n  args:\n    k0: x\n{levels}"})
    with pytest.raises(RecipeError, match="limits are 2,000"):
        load_recipe("mine.yaml")


def test_interpolations_in_a_created_node_count_too():
    levels = {"k0": "x"} | {f"k{n + 1}": f"${{.k{n}}}" * 9 for n in range(12)}
    with pytest.raises(RecipeError, match="limits are 2,000"):
        resolve({"text": escape(yaml.safe_dump(levels)), "made": "${oc.create:${text}}"})


def test_threads_have_a_limit_each_and_leave_omegaconf_untouched():
    classes = (Container, DictConfig, ListConfig)
    before, together = [dict(vars(each)) for each in classes], threading.Barrier(4, timeout=60)
    # The threads meet in mid-resolution, and together they pass the limit.
    values = {"met": "${test.meet:}", "one": 1, "many": ["${one}"] * 600}
    OmegaConf.register_new_resolver("test.meet", lambda: together.wait() >= 0)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(resolve, [values] * 4)) == [{"met": True, "one": 1, "many": [1] * 600}] * 4
    finally:
        OmegaConf.clear_resolver("test.meet")
    assert [dict(vars(each)) for each in classes] == before


def test_defaults_lists_that_multiply_are_refused():
    write({f"r{n}.yaml": f"defaults: [r{n + 1}, r{n + 1}]" for n in range(30)} | {"r30.yaml": "seed: 1"})
    with pytest.raises(RecipeError, match="more than 100 files"):
        load_recipe("r0.yaml")


def test_the_list_of_the_trainers_arguments_is_lightnings():
    assert set(TRAINER_ARGUMENTS) == set(inspect.signature(pl.Trainer).parameters)


@pytest.mark.parametrize("name", list_groups()["optimizer"])
def test_no_real_argument_of_an_optimizer_passes_for_a_misspelling(name):
    config = load_recipe("demo_classify", {"optimizer": name})
    for argument in inspect.signature(optimizer_call(config.optimizer)[0]).parameters.keys() - {
        "params",
        "lr",
        "weight_decay",
    }:
        assert argument in load_recipe(config, {f"optimizer.{argument}": 1}).optimizer.model_extra
