# @package _global_
# A small pretrained network that learns from one of your runs, and from photos that have no label
#
# Source:   Hinton et al., "Distilling the Knowledge in a Neural Network" (2015); the weights are timm's
# Command:  python train.py recipe=distill teacher.checkpoint=RUN data.unlabelled_root=PHOTOS
# Proof:    trained: top-1 0.86 on clothes from 100 labels and 900 other photos, where its teacher has 0.89
#           (docs/benchmarks.md)
# Cost:     about 18 minutes on one CPU core for 1,000 photos, and the teacher's one pass
defaults:
  - /optimizer/adamw
  - /schedule/cosine
  - _self_

task: classification

# The data, its classes and its split are the teacher's, unless data.root names other data.
teacher:
  cache: true
  temperature: 2
  hard_weight: 0.3

model:
  name: timm/efficientnet_lite0.ra_in1k
  pretrained: true

head:
  probe: true

data:
  batch_size: 32
  image_size: 160

augment:
  min_crop_area: 0.5
  policy: trivialaugment

optimizer:
  lr: 1.0e-3
  weight_decay: 0.05
  decay_norm_and_bias: false

schedule:
  warmup: 1

trainer:
  max_epochs: 24
