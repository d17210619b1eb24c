import pytest
import safetensors.torch
import timm
import torch
import torchvision
from timm.data import create_transform, resolve_data_config

from lightning_recipes import RecipeError, evaluate, load, load_recipe, train
from lightning_recipes.data.images import for_scoring, read_image
from lightning_recipes.networks.preprocessing import Normalize
from lightning_recipes.networks.zoo import find_architecture
from support.classification import write_classes
from support.runs import assert_identical

SYNSETS = {"n01440764": 0, "n02123045": 281, "n15075141": 999}


def architecture(name, pretrained=True):
    return find_architecture(load_recipe("imagenet_resnet", {"model.name": name, "model.pretrained": pretrained}).model)


@pytest.fixture(params=["squeezenet1_1", "timm/test_resnet.r160_in1k"])
def published(request, monkeypatch, tmp_path):
    """A network whose download is replaced by random weights: its name, and those weights."""
    if request.param.startswith("timm/"):
        state = timm.create_model("test_resnet").state_dict()
        safetensors.torch.save_file(state, tmp_path / "download")
        monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *args, **kwargs: tmp_path / "download")
    else:
        state = torchvision.models.squeezenet1_1().state_dict()
        monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *args, **kwargs: state)
    return request.param, state


def test_synset_folders_keep_the_imagenet_head(published, tmp_path, monkeypatch):
    name, state = published
    write_classes(tmp_path / "train", dict.fromkeys(list(SYNSETS)[:2], 2))
    write_classes(tmp_path / "val", dict.fromkeys(list(SYNSETS)[1:], 2))
    settings = {"model.name": name, "model.pretrained": True, "data.root": tmp_path, "data.image_size": 32}
    assert evaluate(recipe="imagenet_resnet", overrides=settings).metrics["val/count"] == 4
    run = train("imagenet_resnet", settings | {"data.batch_size": 4, "trainer.max_steps": 1, "optimizer.lr": 0})
    assert any(f"pretrained: {tag}" in (run.dir / "config.yaml").read_text() for tag in ("IMAGENET1K_V1", "r160_in1k"))
    assert train("imagenet_resnet", settings, resume=run).result == run.result

    monkeypatch.undo()  # Loading a run downloads nothing.
    model = load(run)
    assert {synset: model.classes.index(synset) for synset in SYNSETS} == SYNSETS
    for key, parameter in model.network.named_parameters():
        assert_identical(parameter.data, state[key])


@pytest.mark.parametrize("count", [3, 1000])
def test_other_classes_get_a_new_head_on_the_pretrained_body(count, published, colours):
    name, state = published
    found = architecture(name)
    built = found.build(count, found.spec(), pretrained=True).state_dict()
    changed = {key.rsplit(".", 1)[0] for key in state if not torch.equal(built[key], state[key])}
    assert changed in ({"classifier.1"}, {"fc"})
    with pytest.raises(RecipeError, match="scores would be random"):
        evaluate(
            recipe="imagenet_resnet", overrides={"model.name": name, "model.pretrained": True, "data.root": colours}
        )


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (227, 227), (90, 301)])
@pytest.mark.parametrize("name", ["resnet50", "inception_v3", "timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224"])
def test_pretrained_weights_bring_their_librarys_preprocessing(name, size, tmp_path):
    write_classes(tmp_path, {"a": 1}, size=size)
    image, spec = read_image(tmp_path / "a/000.png"), architecture(name).spec()
    if name.startswith("timm/"):
        published = timm.get_pretrained_cfg(name.removeprefix("timm/")).to_dict()
        reference = create_transform(**resolve_data_config(pretrained_cfg=published))
    else:
        reference = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    torch.testing.assert_close(Normalize(spec)(for_scoring(image, spec)[None])[0], reference(image))
