# @package _global_
# A second stage that makes an upscaler look sharp, by inventing detail
#
# Source:   Real-ESRGAN's losses, discriminator and moving average (Wang et al., 2021), with a narrower discriminator,
#           ResNet-18 in place of VGG-19, and the milder degradation of sr_photo
# Command:  python train.py recipe=sr_gan data.root=~/photos init_from=RUN_OR_FILE
# Proof:    trained
# Cost:     x
defaults:
  - /schedule/cosine
  - _self_

task: super_resolution

# The network, the scale and the channels are those of init_from.
data:
  patch_size: 32
  batch_size: 8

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
  perceptual_weight: 0.5
  gan_weight: 0.1

discriminator:
  width: 16

optimizer:
  name: muon  # Under Adam, the discriminator learns nothing for hundreds of steps.
  lr: 0.001
  momentum: 0.9

schedule:
  warmup: 50

ema:
  decay: 0.999

trainer:
  max_steps: 2800
  val_check_interval: 700

checkpointing:
  best: last  # PSNR falls in this stage, so it would choose the start.
