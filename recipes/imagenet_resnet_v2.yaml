# @package _global_
# ResNet-50 on ImageNet, torchvision's second recipe
#
# Source:    Vryniotis, "How to Train State-Of-The-Art Models Using TorchVision's Latest Primitives" (2021)
# Differs:   its script sets the rate once an epoch, and decays the classifier's bias. For those, add
#            schedule.interval=epoch 'optimizer.groups.head={layers:[fc],weight_decay:2e-5}'. It also fills
#            TrivialAugment's borders with black, not the mean colour, and starts its average after the warm-up
# Command:   python train.py recipe=imagenet_resnet_v2 data.root=/data/imagenet
# Published: 80.86% top-1 (torchvision's IMAGENET1K_V2 weights)
# Proof:     step by step, beside torchvision's script and with those keys (docs/benchmarks.md)
# Cost:      750,000 steps of 1,024 images; on few GPUs add trainer.accumulate_grad_batches
defaults:
  - /model/resnet50
  - /optimizer/sgd
  - /schedule/cosine
  - /augment/trivialaugment
  - _self_

task: classification

data:
  batch_size: 1024
  crop_ratio: 0.9655  # 224 of 232.

augment:
  train_scale: 0.7857  # 176 of 224.
  repeats: 4

loss:
  label_smoothing: 0.1

optimizer:
  lr: 0.5
  weight_decay: 2.0e-5
  decay_norm_and_bias: false

schedule:
  warmup: 5
  warmup_lr: 0.005

# torchvision's 0.99998, after the adjustment that its script makes for this batch size, interval and length.
ema:
  decay: 0.9989
  every: 32

trainer:
  max_epochs: 600
