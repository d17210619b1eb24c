# @package _global_
# CIFAR-10 to 94% in eight epochs
#
# Source:    Keller Jordan's airbench94_muon (KellerJordan/cifar10-airbench)
# Command:   python train.py recipe=cifar10_airbench data.root=/data/cifar10
# Published: 94.01% as the mean of 200 runs, with six views of each image
# Proof:     trained: 94.10% and 94.13% with seeds 0 and 1 (docs/benchmarks.md)
# Cost:      0.29 PFLOP: half an hour on two CPU cores. Its author's script takes 2.59 s on an A100
defaults:
  - /schedule/polynomial
  - _self_

task: classification

model:
  name: airbench

data:
  batch_size: 2000
  image_size: 32
  crop_ratio: 1.0
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  on_device: true

augment:
  shift: 2
  flip: alternate

loss:
  label_smoothing: 0.2

scoring:
  flip: true
  shift: 1

# airbench sums the loss over the batch, and we take its mean. So its SGD rates, 0.053 for the biases and 0.67 for the
# head, are 2,000 times as high here. Each decay is 0.004 over the rate.
optimizer:
  name: normalized_muon
  lr: 0.24
  momentum: 0.6
  groups:
    whitening: {layers: [whiten], lr_scale: 441.667, momentum: 0.85, weight_decay: 3.77358e-5, schedule_share: 0.375}
    biases: {layers: [stages.*.bias], lr_scale: 441.667, momentum: 0.85, weight_decay: 3.77358e-5}
    head: {layers: [fc], lr_scale: 5583.33, momentum: 0.85, weight_decay: 2.98507e-6}

trainer:
  max_epochs: 8
  check_val_every_n_epoch: 8
  log_every_n_steps: 5

checkpointing:
  best: last  # CIFAR's held-out set is its test set.
