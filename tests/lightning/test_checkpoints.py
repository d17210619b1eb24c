"""A checkpoint from any Trainer describes itself."""

import pytest
import torch

from lightning_recipes import RecipeError, evaluate, export, load, predict
from lightning_recipes.classification import ClassificationModule
from lightning_recipes.super_resolution import EDSR, SuperResolutionModule
from support import classification
from support.runs import REPOSITORY, assert_identical
from support.tasks import CASES, OwnSteps, own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved(module, *data):
    (trainer := own_trainer()).fit(module, *data)
    trainer.save_checkpoint("own.ckpt")
    return "own.ckpt"


def assert_same_network(first, second):
    assert_identical(first.network.state_dict(), second.network.state_dict())


def test_load_from_checkpoint_needs_no_argument(case, root):
    module = case.module(schedule={"name": "cosine"})
    content = torch.load(path := saved(module, case.data(root)), weights_only=True)
    assert content["hyper_parameters"]["optimizer"] == module.hparams.optimizer == {"lr": 1e-3}
    again = case.kind.load_from_checkpoint(path)
    assert_same_network(again, module)
    assert (again.lr, again.schedule_config.name) == (1e-3, "cosine")
    assert case.data_kind.load_from_checkpoint(path).config == case.data(root).config

    own_trainer(max_steps=0).fit(again, case.data(root))
    assert_identical(again.state_dict(), module.state_dict())
    assert_same_network(case.kind.load_from_checkpoint(saved(again, case.data(root))), again)


def test_the_commands_open_it(case, root):
    module = case.module()
    path, data = saved(module, case.data(root)), case.data(root)
    assert evaluate(path).metrics[case.score] == pytest.approx(module.scores[case.score])
    images = next(iter(data.val_dataloader()[0]))["image"]
    with torch.no_grad():
        torch.testing.assert_close(load(path)(images), module.eval()(images), atol=1e-4, rtol=1e-3)
    output = predict(path, input=root / "val", output="out.csv" if "top1" in case.score else "out")
    assert output.is_dir() or "c0" in output.read_text()
    assert export(path, output="model.safetensors").stat().st_size


def test_a_runs_checkpoint_needs_no_argument(case, root):
    run = case.train(root)
    module = case.kind.load_from_checkpoint(run.dir / "checkpoints/best.ckpt")
    [scores] = own_trainer().validate(
        module, case.data(root, **({"crop_ratio": 1.0} if "top1" in case.score else {})), verbose=False
    )
    assert scores[case.score] == pytest.approx(run.metrics[case.score])


def test_a_released_runs_checkpoint_needs_no_argument(case):
    path = REPOSITORY / "tests/fixtures/release_0_1" / case.name / "checkpoints/last.ckpt"
    module = case.kind.load_from_checkpoint(path, trust=True)
    stored = torch.load(path, weights_only=True)["state_dict"]
    assert_identical(module.state_dict(), {key: value for key, value in stored.items() if "stored." not in key})


def test_a_subclass_with_its_own_arguments_stays_plain_data(root):
    class Own(ClassificationModule):
        def __init__(self, width, spec):
            super().__init__(classification.plain_network(3, width), spec=spec)
            self.save_hyperparameters()

    data = CASES[0].data(root)
    assert_same_network(Own.load_from_checkpoint(saved(module := Own(5, data.spec), data)), module)


def test_a_subclass_that_passes_its_arguments_on_needs_no_argument(root):
    module = OwnSteps("convnet", 3, weight=0.5)
    again = OwnSteps.load_from_checkpoint(saved(module, CASES[0].data(root)))
    assert_same_network(again, module)
    assert again.weight == 0.5


def test_a_network_that_was_an_object_must_be_named(root):
    module = ClassificationModule(classification.plain_network(3))
    path = saved(module, CASES[0].data(root))
    with pytest.raises(RecipeError, match=r"network=\.\.\."):
        ClassificationModule.load_from_checkpoint(path)
    with pytest.raises(RecipeError, match=r"model\._target_"):
        load(path)
    assert_same_network(
        ClassificationModule.load_from_checkpoint(path, network=classification.plain_network(3)), module
    )
    assert_same_network(load(path, {"model._target_": "support.classification.plain_network"}), module)
    named = {"model._target_": "support.classification.plain_network"}
    assert predict(path, named, input=root / "val", output="labels.csv", top_k=2).is_file()


def test_one_of_our_upscalers_describes_itself():
    module = SuperResolutionModule(EDSR(2, blocks=1, width=4), 2, optimizer={"lr": 1e-5})
    assert_same_network(load(saved(module, CASES[3].loader())), module)


def test_classes_of_plain_loaders_count_as_positions(root):
    path = saved(module := CASES[0].module(), CASES[0].loader())
    assert load(path).classes == ["0", "1", "2"]
    [expected] = own_trainer().validate(module, CASES[0].data(root), verbose=False)
    assert evaluate(path, {"data.root": root, "data.image_size": 8}).metrics == pytest.approx(expected)
    assert load(CASES[0].train(root, init_from=path)).classes == ["c0", "c1", "c2"]


@pytest.mark.parametrize("place", ["hyper_parameters", "lightning_recipes"])
def test_a_strangers_checkpoint_runs_no_code(place, root):
    content = torch.load(saved(CASES[0].module(), CASES[0].data(root)), weights_only=True)
    code = {"_target_": "os.mkdir", "path": "ran"}
    content[place].update({"loss": code} if place == "hyper_parameters" else {})
    content[place].get("config", {}).update(model=code)
    torch.save(content, "theirs.ckpt")
    with pytest.raises(RecipeError, match=r"os\.mkdir"):
        ClassificationModule.load_from_checkpoint("theirs.ckpt")
