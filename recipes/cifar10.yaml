# A small, fast network on CIFAR-10, from scratch
#
# Source:   the network and its one-cycle schedule follow Keller Jordan's airbench
# Command:  python train.py recipe=cifar10 data.root=/data/cifar10
# Measured: top-1 0.80 from 10,000 of the 50,000 training images (docs/benchmarks.md)
# Cost:     six minutes on two CPU cores for those
task: classification

model:
  name: cifarnet

data:
  batch_size: 128
  image_size: 32
  crop_ratio: 1.0
  in_memory: true

augment:
  shift: 3
  erasing: 0.3

loss:
  label_smoothing: 0.2

optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.5
  decay_norm_and_bias: false

schedule:
  name: polynomial
  power: 1
  warmup: 3

trainer:
  max_epochs: 25
  check_val_every_n_epoch: 5

checkpointing:
  best: last  # CIFAR's held-out set is its test set.
