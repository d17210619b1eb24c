# @package _global_
# A small network learns to tell drawn figures apart across four cameras, with no download
#
# Source:   generated: 60 identities to train on, and 40 others as queries and gallery
# Command:  python train.py recipe=demo_reid
# Proof:    trained: rank-1 above 0.9
# Cost:     under a minute on two CPU cores
defaults:
  - /model/resnet18
  - /optimizer/adamw
  - /schedule/cosine
  - _self_

task: reid

model:
  stages: 2
  features: 64

data:
  root: demo:people
  batch_size: 32
  images_per_identity: 4
  image_size: [48, 24]

head:
  name: am_softmax

augment:
  shift: 2

loss:
  triplet_weight: 1

optimizer:
  lr: 3.0e-3

schedule:
  warmup: 1

trainer:
  max_epochs: 8
  log_every_n_steps: 11
