# @package _global_
# A pretrained ResNet-18 for images of people, in three epochs that a CPU can afford
#
# Source:   the bag of tricks of Luo et al. (2019), on timm's weights from Wightman et al. (2021)
# Command:  python train.py recipe=reid_small data.root=/data/Market-1501
# Proof:    trained: rank-1 0.731 and mAP 0.491 on Market-1501, in one run
# Cost:     about 1,100 steps on Market-1501
defaults:
  - /data/market1501
  - /optimizer/adamw
  - /schedule/cosine
  - _self_

task: reid

model:
  name: timm/resnet18.a1_in1k
  pretrained: true
  last_stride: 1

# Small batches, since a short run needs steps most. Erasing pays only in longer ones.
data:
  batch_size: 32
  image_size: [192, 96]

augment:
  shift: 6

loss:
  label_smoothing: 0.1
  triplet_weight: 1

optimizer:
  lr: 1.5e-3
  decay_norm_and_bias: false

schedule:
  warmup: 0.3

scoring:
  flip: true

# Only the end is scored: a pass over a benchmark's gallery takes as long as an epoch.
trainer:
  max_epochs: 3
  check_val_every_n_epoch: 3

checkpointing:
  best: last
