# @package _global_
# A second stage with a perceptual and an adversarial loss, which invent detail
#
# Source:   Real-ESRGAN's losses, discriminator and moving average (Wang et al., 2021), with a narrower discriminator,
#           VGG-16 in place of VGG-19, a lighter adversarial loss, and the milder degradation of sr_photo
# Command:  python train.py recipe=sr_gan data.root=~/photos init_from=RUN_OR_FILE
# Proof:    trained: from sr_photo it gives crisper texture for 0.6 dB on a degraded Set5, but no lower distance in
#           other networks (docs/benchmarks.md). Its losses and gradients are those of a plain loop with two optimizers
# Cost:     about half an hour on one CPU core
defaults:
  - /schedule/cosine
  - _self_

task: super_resolution

monitor: val/perceptual  # PSNR falls in this stage.

# The network, the scale and the channels are those of init_from.
data:
  patch_size: 32
  batch_size: 4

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

loss:
  perceptual_weight: 1.0
  gan_weight: 0.03

discriminator:
  width: 16
  lr_scale: 2

optimizer:
  name: adam
  lr: 1.0e-3
  betas: [0.9, 0.99]

schedule:
  warmup: 50

ema:
  decay: 0.995

trainer:
  max_steps: 3200
  val_check_interval: 3200

checkpointing:
  best: last  # The rate ends at 0, and the validation set may be a benchmark.
