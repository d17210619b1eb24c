# @package _global_
# ResNet-50 with a plain softmax on Market-1501, the classic re-identification baseline
#
# Source:    Zheng et al., "Person Re-identification: Past, Present and Future" (2016), in its common PyTorch form.
#            The repository below has the same optimizer, but 256×128 with a shift of 10, 512 features with dropout
#            of 0.5, and 60 epochs with the step at 40
# Command:   python train.py recipe=market1501_softmax data.root=/data/Market-1501
# Published: rank-1 88.84%, mAP 71.59% (layumi/Person_reID_baseline_pytorch, with its own size and length)
# Proof:     none; this code has not trained it on Market-1501
# Cost:      6,060 steps on Market-1501
defaults:
  - /model/resnet50
  - /optimizer/sgd
  - /schedule/step
  - _self_

task: reid

model:
  pretrained: IMAGENET1K_V1
  features: 256

data:
  batch_size: 32
  image_size: [384, 192]
  interpolation: bicubic

optimizer:
  lr: 0.05
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
  backbone_lr_scale: 0.1  # The full rate would wash out the pretrained features.

schedule:
  milestones: [10]

trainer:
  max_epochs: 15

# The queries are a test set, so they select nothing.
checkpointing:
  best: last
