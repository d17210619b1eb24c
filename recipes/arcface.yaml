# @package _global_
# IResNet-50 with the ArcFace margin and a sampled head, for aligned 112×112 faces
#
# Source:    insightface's arcface_torch, configs/ms1mv3_r50.py at commit dfa209de (April 2022). Later revisions
#            lower the rate linearly, as schedule.power=1 does.
#            Deng et al., "ArcFace" (2019); An et al., "Partial FC" (2020)
# Command:   python train.py recipe=arcface data.root=/data/ms1m-retinaface-t1 trainer.devices=8
# Published: on MS1MV3, true accepts of 96.37% on IJB-C at a false-accept rate of 1e-4 (arcface_torch's README). That run
#            used every class, as head.sample_rate=1 does; 0.2 is the rate of its recipes for larger sets
# Proof:     trained only briefly: a small network on half of LFW's people verifies 67% of the others' pairs, from 62%
# Cost:      about 101,000 steps on MS1MV3
defaults:
  - /optimizer/sgd
  - /schedule/polynomial
  - _self_

task: reid

# Both lists of pairs and held-out identities give this score.
monitor: val/eer

# An IResNet ends in a linear layer and a batch norm of its own.
model:
  name: iresnet50
  neck: false

# 128 images on each of 8 GPUs.
data:
  batch_size: 1024
  image_size: 112

head:
  name: arcface
  sample_rate: 0.2

optimizer:
  lr: 0.1
  weight_decay: 5.0e-4

schedule:
  power: 2

scoring:
  flip: true

trainer:
  max_epochs: 20
  gradient_clip_val: 5

# LFW and its like are test sets, so they select nothing.
checkpointing:
  best: last
