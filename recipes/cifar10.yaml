# @package _global_
# A small, fast network on CIFAR-10, from scratch
#
# Source:   the network and its one-cycle schedule follow Keller Jordan's airbench, which cifar10_airbench has in full
# Command:  python train.py recipe=cifar10 data.root=/data/cifar10
# Proof:    trained: top-1 0.80 from 10,000 of the 50,000 training images (docs/benchmarks.md)
# Cost:     six minutes on two CPU cores for those
defaults:
  - /data/cifar
  - /optimizer/adamw
  - /schedule/polynomial
  - /augment/shift_erase
  - _self_

task: classification

model:
  name: cifarnet

loss:
  label_smoothing: 0.2

optimizer:
  lr: 0.01
  weight_decay: 0.5
  decay_norm_and_bias: false

schedule:
  warmup: 3

trainer:
  max_epochs: 25
  check_val_every_n_epoch: 5

checkpointing:
  best: last  # CIFAR's held-out set is its test set.
