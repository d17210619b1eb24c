# @package _global_
# FSRCNN on the 91 images
#
# Source:    Dong et al., "Accelerating the Super-Resolution Convolutional Neural Network" (2016): its network,
#            images, shrunk copies and loss
# Differs:   the paper trains with SGD, for far longer. This has Muon, and mirrors the patches too
# Command:   python train.py recipe=t91_fsrcnn data.root=/data/T91 data.val_root=/data/Set5
# Published: 36.94 dB on Set5 at ×2
# Proof:     trained: 37.07 dB (docs/benchmarks.md)
# Cost:      20 minutes on one CPU core
defaults:
  - /schedule/polynomial
  - _self_

task: super_resolution

model:
  name: fsrcnn

data:
  scale: 2
  patch_size: 24
  batch_size: 16

augment:
  shrunk_copies: [0.9, 0.8, 0.7, 0.6]

loss:
  _target_: lightning_recipes.super_resolution.LumaMSELoss

optimizer:
  name: muon
  lr: 0.008
  momentum: 0.9

schedule:
  warmup: 300

trainer:
  max_steps: 30000
  val_check_interval: 10000
  precision: 32  # With no skip connection, the layers carry whole pixel values.

checkpointing:
  best: last  # A benchmark must select nothing.
