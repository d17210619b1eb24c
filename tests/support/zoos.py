"""A tiny model of each type that transformers classifies with, and a photo to compare libraries on."""

import numpy as np
import torch
from PIL import Image

_LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_VIT = _LAYER | {"patch_size": 32}
_DEPTHS = {"depths": [1, 1, 1, 1]}
_STAGES = _DEPTHS | {"hidden_sizes": [8, 16, 16, 32]}
_SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}
_TEXT = _LAYER | {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1}
_TWO_TOWERS = {"vision_config": _VIT, "text_config": _TEXT}
TINY = {
    **dict.fromkeys(("beit", "data2vec-vision", "deit", "ijepa", "vit", "vit_msn"), _VIT),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), _VIT),
    **dict.fromkeys(("clip", "metaclip_2", "siglip", "siglip2"), _TWO_TOWERS),
    **dict.fromkeys(("swin", "swinv2", "donut-swin", "dinat"), _SWIN),
    **dict.fromkeys(("convnext", "convnextv2", "poolformer"), _STAGES),
    # oneDNN corrupts memory in the backward pass of a strided 1×1 convolution with fewer channels.
    "resnet": _DEPTHS | {"hidden_sizes": [16, 16, 32, 32]},
    **dict.fromkeys(("pvt", "pvt_v2", "segformer"), _STAGES | {"num_attention_heads": [1, 1, 1, 1]}),
    **dict.fromkeys(("regnet", "swiftformer"), _DEPTHS),
    "bit": _DEPTHS | {"hidden_sizes": [32, 32, 64, 64], "num_groups": 4},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [8, 12, 24]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "focalnet": _DEPTHS | {"embed_dim": 8},
    "hiera": _DEPTHS | {"embed_dim": 8},
    "imagegpt": {"n_embd": 16, "n_layer": 1},
    "levit": {"depths": [1, 1, 1]},
    "perceiver": {
        "num_latents": 4,
        "d_latents": 16,
        "d_model": 512,
        "num_self_attends_per_block": 1,
        "image_size": 224,
    },
    "shieldgemma2": {"vision_config": _VIT, "text_config": _TEXT | {"num_key_value_heads": 1, "head_dim": 8}},
    "timm_wrapper": {"architecture": "test_resnet"},
}
"""Types that are left out are small enough as they come."""

PROCESSOR_SETTINGS = {
    **{kind: {"size": {"shortest_edge": 224}} for kind in ("cvt", "regnet", "resnet", "convnext")},
    **{kind: {"size": {"shortest_edge": 288}} for kind in ("mobilevit", "mobilevitv2")},  # As published.
    "donut-swin": {"size": {"height": 224, "width": 224}},
    "imagegpt": {"clusters": np.zeros((512, 3)).tolist()},
}


def photo():
    """Blotches, on which another crop or filter shows. Its margins come out even, which all libraries cut alike."""
    noise = np.random.default_rng(1).integers(0, 256, (16, 32, 3), np.uint8)
    return Image.fromarray(noise).resize((640, 320), Image.Resampling.BICUBIC)


def shaken(network):
    """No tensor keeps the value that a new network starts with, so that one which was not loaded shows."""
    with torch.no_grad():
        for tensor in network.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.004 * torch.randn_like(tensor))
    return network.eval()
