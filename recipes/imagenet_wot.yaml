# @package _global_
# Int8 training with throttling, until the weights can carry their own error correction
#
# Source:    Guan et al., "In-Place Zero-Space Memory Protection for CNN" (2019), with the defaults of its
#            wot.py. Its run_wot.sh halves the batch, to 128
# Command:   python train.py recipe=imagenet_wot data.root=/data/imagenet
# Published: it stops at the int8 score, which is 69.07% top-1 for torchvision's first ResNet-18 weights
# Proof:     none on ImageNet; it was trained on a part of CIFAR-10 (docs/benchmarks.md)
# Cost:      up to 100,000 steps on ImageNet; it stops once it is as good as the starting network in int8
defaults: [imagenet_qat, _self_]

quant:
  mode: wot

trainer:
  val_check_interval: 0.2
