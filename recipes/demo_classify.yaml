# @package _global_
# A small network on handwritten digits, with no download
#
# Source:   the digits of Alpaydin and Kaynak (UCI) that scikit-learn ships; every fifth is held out
# Command:  python train.py recipe=demo_classify
# Proof:    trained: top-1 above 0.97
# Cost:     under a minute on two CPU cores
defaults:
  - /optimizer/sgd
  - /schedule/cosine
  - _self_

task: classification

model:
  name: convnet
  args: {widths: [16, 32, 64]}

data:
  root: demo:digits
  batch_size: 64
  image_size: 16
  crop_ratio: 1.0

augment:
  min_crop_area: 0.7
  flip: 0  # A mirrored digit is another shape.

optimizer:
  lr: 0.1
  nesterov: true
  weight_decay: 5.0e-4

schedule:
  warmup: 1

trainer:
  max_epochs: 10
  log_every_n_steps: 11
