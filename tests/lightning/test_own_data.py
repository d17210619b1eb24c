"""Data that the user brings to their own Trainer: DataFrames, and loaders with classes of their own."""

import pandas as pd
import pytest
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from lightning_recipes import RecipeError, load
from lightning_recipes.classification import ClassificationModule
from support.hub import write_model
from support.tasks import CASES, own_trainer

CLASSIFIER = CASES[0]


def loader(root):
    return DataLoader(ImageFolder(root / "train", PILToTensor()), 6)


def test_a_bare_data_frame_is_a_root(case, root):
    paths = sorted(root.glob("train/*/*"))
    labels = {} if case.name == "super_resolution" else {"label": [path.parent.name for path in paths]}
    data = case.data(pd.DataFrame({"path": paths, **labels}), splits=["train"])
    assert len(data.train_set) == len(paths)


def test_a_loader_that_numbers_the_same_classes_otherwise_is_refused(root):
    module = CLASSIFIER.module(classes=["c2", "c0", "c1"])
    for run in (own_trainer().fit, own_trainer().validate, own_trainer().test):
        with pytest.raises(RecipeError, match="c0, c1, c2, and the module's c2, c0, c1"):
            run(module, loader(root))
    with pytest.raises(RecipeError, match="the module's c2"):
        own_trainer().validate(module, CLASSIFIER.data(root).val_dataloader())
    own_trainer().validate(module, CLASSIFIER.data(root))


def test_a_loaded_module_warns_of_other_classes_and_takes_them_when_told(root, capsys):
    (trainer := own_trainer()).fit(CLASSIFIER.module(classes=["x", "y", "z"]), loader(root))
    trainer.save_checkpoint("named.ckpt")
    assert "matched by position" not in capsys.readouterr().out
    module = ClassificationModule.load_from_checkpoint("named.ckpt")
    own_trainer().fit(module, loader(root))
    assert "matched by position" in capsys.readouterr().out
    module.classes = ["c0", "c1", "c2"]
    (trainer := own_trainer()).fit(module, loader(root))
    trainer.save_checkpoint("tuned.ckpt")
    assert load("tuned.ckpt").classes == module.classes


def test_a_spec_with_other_statistics_than_the_weights_brings_a_warning(root, capsys):
    write_model("model", "vit")
    model = {"name": "model", "pretrained": True}
    own = ClassificationModule(model, 3).spec
    assert "were trained with mean" not in capsys.readouterr().out
    ClassificationModule(model, 3, spec=own.overridden(mean=[0.1, 0.2, 0.3]))
    assert "were trained with mean" in capsys.readouterr().out


def test_a_hub_folder_as_init_from_brings_its_own_preprocessing():
    write_model("model", "vit")
    _, processor = write_model("tuned", "vit")
    processor.image_mean = [0.1, 0.2, 0.3]
    processor.save_pretrained("tuned")
    for start in ("tuned", "tuned/model.safetensors"):
        model = load(recipe="finetune", overrides={"model.name": "model", "init_from": start})
        assert model.spec.mean == pytest.approx([0.1, 0.2, 0.3], abs=1e-5)
