# @package _global_
# A student of `distill`, trained on in int8 with the same teacher, where a plain int8 export loses too much
#
# Source:   quantisation-aware training, after Jacob et al., "Quantization and Training of Neural Networks" (2018)
# Command:  python train.py recipe=distill_int8 init_from=STUDENT teacher.checkpoint=RUN
# Proof:    trained: a MobileNetV4 on clothes has 0.84 in validation as int8, where its plain export has 0.82. A
#           MobileNetV3, which falls from 0.82 to 0.46 in int8, comes back only to 0.67
# Cost:     one to three minutes on one CPU core for 1,000 photos
defaults:
  - /optimizer/adamw
  - /schedule/cosine
  - _self_

task: int8

# The network, the data, the unlabelled images and the way of distilling are those of init_from.
quant:
  mode: qat
  per_channel: true
  range_momentum: 0.9

freeze_batchnorm: true

data:
  batch_size: 32

optimizer:
  lr: 5.0e-5
  weight_decay: 0.0

trainer:
  max_epochs: 3
