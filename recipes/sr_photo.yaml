# @package _global_
# An upscaler for blurred, noisy JPEGs, from your own photos in minutes on a CPU
#
# Source:   Real-ESRGAN's compact network and order of degradations (Wang et al., 2021), with a smaller network,
#           milder degradation and L1 alone
# Command:  python train.py recipe=sr_photo data.root=~/photos
# Proof:    trained: 29.70 dB on a degraded Set5 at ×2 after training on 118 photos, where bicubic has 28.11 and
#           sr_small 28.06; 34.33 dB on the clean Set5, where they have 33.68 and 37.14
# Cost:     about 12 minutes on one CPU core
defaults:
  - /schedule/polynomial
  - _self_

task: super_resolution

model:
  name: spandrel/Compact
  args: {num_feat: 32, num_conv: 8}

data:
  scale: 2
  patch_size: 32
  batch_size: 12

augment:
  grey: 0.05

degrade:
  blur: [0.2, 2.0]
  filters: [bicubic, bilinear, box, lanczos]
  noise: [0, 15]
  jpeg: [35, 95]
  second_round: 0.1
  skip: 0.15
  clean: 0.1

optimizer:
  name: muon  # In a run this short it learns more from each step than Adam.
  lr: 0.003
  momentum: 0.9

schedule:
  warmup: 300

trainer:
  max_steps: 6000
  val_check_interval: 2000

checkpointing:
  best: last  # The rate ends at 0, and the validation set may be a benchmark.
