# @package _global_
# A small upscaler for your own photos, in minutes on a CPU
#
# Source:   EDSR's residual blocks, as a correction to bicubic
# Command:  python train.py recipe=sr_small data.root=~/photos
# Proof:    trained: 37.14 dB on Set5 at ×2 after training on 118 photos, where bicubic has 33.68 (docs/benchmarks.md)
# Cost:     about 12 minutes on one CPU core
defaults:
  - /schedule/polynomial
  - _self_

task: super_resolution

model:
  name: compact

data:
  scale: 2
  patch_size: 24
  batch_size: 24

optimizer:
  _target_: timm.optim.Muon  # In a run this short it learns more from each step than Adam.
  lr: 0.003
  momentum: 0.9

schedule:
  warmup: 300

trainer:
  max_steps: 6000
  val_check_interval: 1500

checkpointing:
  best: last  # The rate ends at 0, and the validation set may be a benchmark.
