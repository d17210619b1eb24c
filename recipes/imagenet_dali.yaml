# @package _global_
# The classic ResNet-50 recipe, with JPEGs decoded and resized by NVIDIA DALI
#
# Source:    imagenet_resnet; NVIDIA DALI, which is the `dali` extra
# Command:   python train.py recipe=imagenet_dali data.root=/data/imagenet
# Published: as imagenet_resnet
# Proof:     none beyond imagenet_resnet's; DALI has run on a CPU only (docs/benchmarks.md)
# Cost:      as imagenet_resnet, with less work for the CPU
defaults: [imagenet_resnet, _self_]
data: {backend: dali}
