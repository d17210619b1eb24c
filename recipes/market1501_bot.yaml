# @package _global_
# ResNet-50 on Market-1501 with the bag of tricks: triplets, a BN neck, last stride 1, erasing
#
# Source:    Luo et al., "Bag of Tricks and a Strong Baseline for Deep Person Re-identification" (2019), as
#            softmax_triplet.yml of its repository runs it. There the warm-up rises once an epoch, not at each step,
#            and erasing writes the mean after normalising, which gives a lighter grey
# Command:   python train.py recipe=market1501_bot data.root=/data/Market-1501
# Published: rank-1 94.1%, mAP 85.7% without centre loss (michuanhaohao/reid-strong-baseline)
# Proof:     none; this code has not trained it on Market-1501
# Cost:      about 22,000 steps on Market-1501
defaults:
  - /model/resnet50
  - /data/market1501
  - /optimizer/adam
  - /schedule/step
  - _self_

task: reid

model:
  pretrained: IMAGENET1K_V1
  last_stride: 1

augment:
  shift: 10
  erasing: 0.5

loss:
  label_smoothing: 0.1
  triplet_weight: 1

optimizer:
  lr: 3.5e-4
  weight_decay: 5.0e-4

schedule:
  warmup: 10
  warmup_lr: 3.5e-6
  milestones: [40, 70]

trainer:
  max_epochs: 120
  check_val_every_n_epoch: 10

# The queries are a test set, so they select nothing.
checkpointing:
  best: last
