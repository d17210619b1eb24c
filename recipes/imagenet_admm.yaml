# @package _global_
# Int8 training with an ADMM penalty that draws the weights towards the same constraint as throttling
#
# Source:   the alternative in Guan et al., "In-Place Zero-Space Memory Protection for CNN" (2019)
# Command:  python train.py recipe=imagenet_admm data.root=/data/imagenet
# Proof:    none on ImageNet; it was trained on a part of CIFAR-10 (docs/benchmarks.md)
# Cost:     100,000 steps on ImageNet
defaults: [imagenet_qat, _self_]

# The default quant.beta is far too weak for a short run. docs/int8.md says how to choose it.
quant:
  mode: admm

trainer:
  val_check_interval: 0.2
