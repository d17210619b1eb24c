# @package _global_
# A pretrained network, fine-tuned on a few hundred to a few thousand of your own photos
#
# Source:   the weights are timm's, from Wightman et al., "ResNet strikes back" (2021)
# Command:  python train.py recipe=finetune data.root=my_photos
# Proof:    trained: top-1 0.70 from 1,000 CIFAR-10 images, where a linear probe gets 0.67 (docs/benchmarks.md)
# Cost:     eight minutes on two CPU cores for 1,000 photos
defaults:
  - /optimizer/adamw
  - /schedule/cosine
  - _self_

task: classification

# Every class counts alike, however rare. To draw the rare ones more often too, set data.balance.
monitor: val/balanced_accuracy

model:
  name: timm/resnet18.a1_in1k
  pretrained: true

# With few images there are few steps, so the run starts from a linear probe and moves gently from there.
head:
  probe: true
freeze_batchnorm: true

# best.ckpt keeps features of the training images, so that `predict` can tell an image that is unlike all of them.
confidence:
  references: 2000

data:
  batch_size: 32

augment:
  min_crop_area: 0.8

loss:
  label_smoothing: 0.1

optimizer:
  lr: 2.0e-4
  # The rate that suits a ResNet wrecks a pretrained transformer.
  transformer_lr: 1.0e-5
  decay_norm_and_bias: false

schedule:
  warmup: 0.5

trainer:
  max_epochs: 4
