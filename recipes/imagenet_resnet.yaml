# @package _global_
# ResNet-50 on ImageNet, the classic 90-epoch recipe
#
# Source:    He et al., "Deep Residual Learning for Image Recognition" (2016), as PyTorch's example runs it
# Differs:   that script also trains on each epoch's last, partial batch
# Command:   python train.py recipe=imagenet_resnet data.root=/data/imagenet
# Published: 76.13% top-1 (torchvision's first ResNet-50 weights)
# Proof:     step by step, beside PyTorch's example (docs/benchmarks.md)
# Cost:      450,000 steps on ImageNet: days on one GPU
defaults:
  - /model/resnet50
  - /optimizer/sgd
  - /schedule/step
  - _self_

task: classification

# Crops are 224 and validation takes the central 0.875, unless pretrained weights bring their own.
data:
  batch_size: 256

optimizer:
  lr: 0.1
  momentum: 0.9

schedule:
  period: 30

trainer:
  max_epochs: 90
