"""Small models with random weights, saved by their own libraries as they would be on the hub."""

import torch


def write_model(folder, kind="dinov2", classes=5):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    if kind == "dinov2":
        network = hf.Dinov2Model(hf.Dinov2Config(**sizes | {"image_size": 32}))
        processor = hf.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16, **statistics)
    elif kind == "vit":
        network = hf.ViTForImageClassification(hf.ViTConfig(**sizes, intermediate_size=32, num_labels=classes))
        processor = hf.ViTImageProcessor(size={"height": 16, "width": 16}, **statistics)
    else:
        # With fewer channels, oneDNN corrupts memory in the backward pass of a strided 1×1 convolution.
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], num_labels=classes)
        network = hf.ResNetForImageClassification(config)
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8, **statistics)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network.eval(), processor
