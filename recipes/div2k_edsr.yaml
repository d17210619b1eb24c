# @package _global_
# EDSR on DIV2K, as first published
#
# Source:    Lim et al., "Enhanced Deep Residual Networks for Single Image Super-Resolution" (2017)
# Command:   python train.py recipe=div2k_edsr data.root=/data/DIV2K data.val_root=/data/Set5
# Published: 38.11 dB on Set5 at ×2, and 32.46 dB at ×4 after a warm start from ×2
# Proof:     none; this code has not trained it to the end
# Cost:      4.8 million patches: days on one GPU
defaults:
  - /model/edsr
  - /data/div2k
  - /optimizer/adam
  - /schedule/step
  - _self_

task: super_resolution

optimizer:
  lr: 1.0e-4

schedule:
  period: 200000
  factor: 0.5

trainer:
  max_steps: 300000
  val_check_interval: 10000
  precision: 32

checkpointing:
  best: last  # A benchmark must select nothing.
