# @package _global_
# From a float network to a throttled int8 one on handwritten digits, with no download
#
# Source:   Guan et al., "In-Place Zero-Space Memory Protection for CNN" (2019), on the digits of demo_classify
# Command:  python train.py recipe=demo_int8
# Proof:    trained: top-1 above 0.97, with no large weight left
# Cost:     under a minute on two CPU cores
defaults: [demo_classify, _self_]
task: int8

model:
  pretrained: false

quant:
  mode: wot
  float_phase: 10
  target: null  # Every step is wanted: one image more or less would otherwise end a run this small.

schedule:
  warmup: 1.5

trainer:
  max_epochs: 15
