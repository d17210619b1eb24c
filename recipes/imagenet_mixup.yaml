# @package _global_
# ResNet-50 on ImageNet with mixup, label smoothing, AutoAugment and a cosine schedule
#
# Source:    He et al., "Bag of Tricks for Image Classification with Convolutional Neural Networks" (2019),
#            with AutoAugment and random erasing added. Unlike GluonCV's script for it, this has no PCA lighting noise,
#            and does not start each block's last batch norm at zero
# Command:   python train.py recipe=imagenet_mixup data.root=/data/imagenet
# Published: none for these very settings; imagenet_distill gives the paper's
# Proof:     none; this code has not trained it to the end
# Cost:      1,000,000 steps on ImageNet: days on several GPUs
defaults:
  - /model/resnet50
  - /optimizer/sgd
  - /schedule/cosine
  - /augment/autoaugment
  - _self_

task: classification

data:
  batch_size: 256

loss:
  label_smoothing: 0.1

optimizer:
  lr: 0.1
  nesterov: true
  decay_norm_and_bias: false

schedule:
  warmup: 5

trainer:
  max_epochs: 200  # Mixup needs a longer run than the classic recipe.
