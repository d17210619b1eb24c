# @package _global_
# RCAN-it: RCAN with SiLU, LAMB and large batches, on DIV2K and Flickr2K. div2k_rcan_stage2 finishes it
#
# Source:    Lin et al., "Revisiting RCAN: Improved Training for Image Super-Resolution" (2022), as RCAN_Improved.yaml
#            of zudi-lin/rcan-it runs it on four GPUs. It lists 3,550 images, where the two training sets have 3,450
# Command:   python train.py recipe=div2k_rcan data.root=/data/DF2K data.val_root=/data/Set5
# Published: 38.37 dB on Set5 at ×2, after the second stage
# Proof:     none; only its speed was measured (docs/benchmarks.md)
# Cost:      41 million patches: days on several GPUs. On one, add trainer.accumulate_grad_batches=8
defaults:
  - /model/rcan
  - /data/div2k
  - /optimizer/lamb
  - /schedule/cosine
  - _self_

task: super_resolution

model:
  args: {activation: silu, res_scale: 0.1, upsampler_activation: true}

data:
  batch_size: 256

optimizer:
  lr: 0.0032
  max_weight_norm: 10  # Without it the weights grow without bound in a run this long.
  bias_correction: false

trainer:
  max_steps: 160000
  val_check_interval: 5000
  precision: 32

checkpointing:
  best: last  # A benchmark must select nothing.
