# @package _global_
# RCAN on DIV2K, as first published
#
# Source:    Zhang et al., "Image Super-Resolution Using Very Deep Residual Channel Attention Networks" (2018)
# Command:   python train.py recipe=div2k_rcan_classic data.root=/data/DIV2K data.val_root=/data/Set5
# Published: 38.27 dB on Set5 at ×2, and 32.63 dB at ×4 after a warm start from ×2
# Proof:     none; only its speed was measured (docs/benchmarks.md)
# Cost:      16 million patches: a week or more on one GPU
defaults:
  - /model/rcan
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
  max_steps: 1000000
  val_check_interval: 20000
  precision: 32

checkpointing:
  best: last  # A benchmark must select nothing.
