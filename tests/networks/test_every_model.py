"""Each library's models give here what they give there, from the same photo, or are refused with a reason."""

import copy

import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers as hf
from timm.data import create_transform, resolve_data_config
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from lightning_recipes import RecipeError, load
from lightning_recipes.data.images import for_scoring
from lightning_recipes.networks.features import all_logits
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.schema.recipe import ModelConfig
from support.zoos import PROCESSOR_SETTINGS, TINY, photo, shaken

REFUSED = {
    "dinat": "requires the natten library",
    "donut-swin": "does more than resize",
    "imagegpt": "no pixels",
    "shieldgemma2": "cannot build|cannot take images",
    "siglip2": "not three planes of pixels",
    "textnet": "follows the photo's shape",
}
TIMM = """
    resnet18.a1_in1k test_vit.r160_in1k convnext_atto.d2_in1k efficientnet_b0.ra_in1k mobilenetv3_small_050.lamb_in1k
    regnetx_002.pycls_in1k densenet121.ra_in1k deit_tiny_distilled_patch16_224.fb_in1k levit_128s.fb_dist_in1k
    swin_tiny_patch4_window7_224.ms_in1k mobilevit_xxs.cvnets_in1k poolformer_s12.sail_in1k pit_ti_224.in1k
    xcit_nano_12_p16_224.fb_in1k ghostnet_100.in1k edgenext_xx_small.in1k repvit_m0_9.dist_450e_in1k
    inception_v3.tf_in1k maxvit_rmlp_pico_rw_256.sw_in1k eva02_tiny_patch14_336.mim_in22k_ft_in1k
    coatnet_nano_rw_224.sw_in1k tiny_vit_5m_224.dist_in22k_ft_in1k
""".split()  # noqa: SIM905
TORCHVISION = """
    squeezenet1_1 resnet18 mobilenet_v3_small efficientnet_b0 regnet_x_400mf shufflenet_v2_x0_5 mnasnet0_5 googlenet
    inception_v3 densenet121 swin_t vit_b_32
""".split()  # noqa: SIM905


def mostly_slow(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def opened(name):
    return load(recipe="imagenet_resnet", overrides={"model.name": name, "model.pretrained": True})


def assert_same_answer(model, pixels, theirs, bgr=False):
    """`theirs` gives logits for the `pixels` that its library made of the photo."""
    with torch.no_grad():
        prepared, expected = model.normalize(for_scoring(photo(), model.spec)[None]), theirs(pixels)
        given = pixels.flip(1) if bgr else pixels
        assert (prepared - given).abs().mean() * min(model.spec.std) < 0.6 / 255
        torch.testing.assert_close(all_logits(model.network(given))[0], expected, rtol=1e-3, atol=1e-3)
        logits = next(model.outputs([photo()]))
    assert (logits - expected[0]).norm() <= 0.02 * expected.norm()


def assert_only_the_head_is_new(name, body, classes=7):
    """`body` holds the library's tensors. The new head is whatever has `classes` rows."""
    architecture = find_architecture(ModelConfig(name=name, pretrained=True))
    network = architecture.build(classes, architecture.spec(), pretrained=True)
    state = network.state_dict()
    kept = [key for key in state if key in body and state[key].shape[:1] != (classes,)]
    assert len(kept) > 0.7 * len(state)
    torch.testing.assert_close({key: state[key] for key in kept}, {key: body[key] for key in kept}, rtol=0, atol=0)
    outputs = network(torch.randn(2, 3, *architecture.spec().size))
    sum(logits.square().sum() for logits in all_logits(outputs)).backward()
    assert [key for key, each in network.named_parameters() if each.requires_grad and each.grad is None] == []
    assert sum(each.requires_grad for each in network.parameters()) > 0.5 * len(list(network.parameters()))


def saved_by_transformers(kind):
    """The library's own classifier and processor, which are also saved to the folder `model`."""
    torch.manual_seed(0)
    classes = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES[kind]
    name = classes if isinstance(classes, str) else classes[0]
    config = hf.AutoConfig.for_model(kind, **copy.deepcopy(TINY.get(kind, {})), num_labels=5, architectures=[name])
    config.save_pretrained("model")
    if kind == "timm_wrapper":
        config.pretrained_cfg = timm.get_pretrained_cfg("test_resnet").to_dict()
        processor = hf.TimmWrapperImageProcessor(config.pretrained_cfg)
    else:
        names = IMAGE_PROCESSOR_MAPPING_NAMES.get(kind) or {"torchvision": "BitImageProcessor"}
        processor = getattr(hf, names["torchvision"])(**PROCESSOR_SETTINGS.get(kind, {}))
    processor.save_pretrained("model")
    if kind in REFUSED and kind != "shieldgemma2":  # The others are refused before their weights are read.
        return None, None
    network = shaken(getattr(hf, name)(config))
    # A wrapped timm model is published under timm's own keys.
    network.save_pretrained("model", state_dict=getattr(network, "timm_model", network).state_dict())
    return network, processor


@pytest.mark.parametrize(
    "kind", mostly_slow(MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, "clip", "mobilevit", "poolformer", "siglip2")
)
def test_each_type_of_transformers(kind):
    theirs, processor = saved_by_transformers(kind)
    if kind in REFUSED:
        with pytest.raises(RecipeError, match=REFUSED[kind]):
            opened("model")
        return
    pixels = processor(photo(), return_tensors="pt")["pixel_values"]
    bgr = getattr(processor, "do_flip_channel_order", False) or kind == "pp_lcnet"
    assert_same_answer(opened("model"), pixels, lambda pixels: theirs(pixels)[0], bgr)
    assert_only_the_head_is_new("model", getattr(theirs, "timm_model", theirs).state_dict())


@pytest.mark.parametrize(
    "kind", mostly_slow(["clip", "siglip", "metaclip_2", "cvt", "deit", "levit", "beit"], "siglip")
)
def test_a_backbone_that_was_saved_without_a_classifier(kind):
    classifier, _ = saved_by_transformers(kind)
    backbone = shaken(hf.AutoModel.from_config(classifier.config))
    backbone.save_pretrained("model")
    body = backbone.state_dict()
    assert_only_the_head_is_new("model", body | {f"{classifier.base_model_prefix}.{key}": body[key] for key in body})


@pytest.mark.parametrize("name", mostly_slow(TIMM, "test_vit.r160_in1k"))
def test_each_family_of_timm(name, monkeypatch, tmp_path):
    torch.manual_seed(0)
    theirs = shaken(timm.create_model(name))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "download")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *args, **kwargs: tmp_path / "download")
    pixels = create_transform(**resolve_data_config(model=theirs))(photo())[None]
    assert_same_answer(opened(f"timm/{name}"), pixels, theirs)
    assert_only_the_head_is_new(f"timm/{name}", theirs.state_dict())

    timm.models.save_for_hf(theirs, "model", safe_serialization=True)
    assert_same_answer(opened("model"), pixels, theirs)


@pytest.mark.parametrize("name", mostly_slow(TORCHVISION, "squeezenet1_1"))
def test_each_family_of_torchvision(name, monkeypatch):
    torch.manual_seed(0)
    quick = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    state = shaken(torchvision.models.get_model(name, **quick)).state_dict()
    for module in ("_api", "densenet"):
        place = f"torchvision.models.{module}.load_state_dict_from_url"
        monkeypatch.setattr(place, lambda *args, **kwargs: copy.deepcopy(state), raising=False)
    weights = torchvision.models.get_model_weights(name).DEFAULT
    theirs = torchvision.models.get_model(name, weights=weights).eval()
    assert_same_answer(opened(name), weights.transforms()(photo())[None], theirs)
    assert_only_the_head_is_new(name, theirs.state_dict())
    torch.save(theirs.state_dict(), "theirs.pt")
    from_file = load(recipe="finetune", overrides={"model.name": name, "init_from": "theirs.pt"})
    assert_same_answer(from_file, weights.transforms()(photo())[None], theirs)
