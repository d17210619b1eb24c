# @package _global_
# A tiny upscaler on drawn shapes, with no download
#
# Source:   44 drawings that are made on first use; 4 are held out
# Command:  python train.py recipe=demo_sr data.scale=4
# Proof:    trained: above bicubic at ×2, ×3, ×4 and ×8
# Cost:     under a minute on two CPU cores
defaults:
  - /optimizer/adam
  - /schedule/cosine
  - _self_

task: super_resolution

model:
  name: compact
  args: {blocks: 2, width: 24}

data:
  root: demo:shapes
  scale: 2
  patch_size: 16
  batch_size: 16

optimizer:
  lr: 0.005

schedule:
  warmup: 20

trainer:
  max_steps: 400
  val_check_interval: 80
  log_every_n_steps: 20
