# @package _global_
# DeiT-S on ImageNet: a vision transformer from scratch, with no teacher
#
# Source:    Touvron et al., "Training data-efficient image transformers" (2021), as facebookresearch/deit runs it
# Differs:   its script fills an erased box with noise, not the mean colour, and keeps an average that it never scores
# Command:   python train.py recipe=imagenet_deit data.root=/data/imagenet
# Published: 79.8% top-1
# Proof:     step by step, beside that code (docs/benchmarks.md)
# Cost:      375,000 steps of 1,024 images: days on four GPUs. On fewer add trainer.accumulate_grad_batches
defaults:
  - /optimizer/adamw
  - _self_

task: classification

model:
  name: timm/deit_small_patch16_224
  args:
    drop_path_rate: 0.1

data:
  batch_size: 1024
  crop_ratio: 0.875
  interpolation: bicubic

augment:
  policy: timm_randaugment
  erasing: 0.25
  repeats: 3
  mixup: 0.8
  cutmix: 1.0

loss:
  label_smoothing: 0.1

optimizer:
  lr: 1.0e-3  # 5e-4 for each 512 images.
  weight_decay: 0.05
  decay_norm_and_bias: false

schedule:
  name: deit
  interval: epoch
  warmup: 5
  warmup_lr: 1.0e-6
  final_lr: 1.0e-5

trainer:
  max_epochs: 300
