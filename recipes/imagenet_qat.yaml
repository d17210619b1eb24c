# @package _global_
# Quantisation-aware training: a pretrained network to 8-bit weights and activations
#
# Source:    the baseline of Guan et al., "In-Place Zero-Space Memory Protection for CNN" (2019)
# Command:   python train.py recipe=imagenet_qat data.root=/data/imagenet
#            python train.py recipe=imagenet_qat init_from=RUN
# Published: 69.07% top-1 for torchvision's first ResNet-18 weights in int8
# Proof:     none on ImageNet; it was trained on a part of CIFAR-10 (docs/benchmarks.md)
# Cost:      100,000 steps on ImageNet
defaults:
  - /optimizer/sgd
  - _self_

task: int8

# The network is that of init_from=RUN, or else a pretrained resnet18. model.name picks another.
quant:
  mode: qat

data:
  batch_size: 256

optimizer:
  lr: 1.0e-4
  momentum: 0.9

trainer:
  max_epochs: 20
