# @package _global_
# RCAN-it's second stage: a finished div2k_rcan run, trained further on larger patches
#
# Source:    RCAN_x2_LP.yaml of zudi-lin/rcan-it, with the rate, length and four GPUs that its author gives for it.
#            At ×3 and ×4 its batch is 128
# Command:   python train.py recipe=div2k_rcan_stage2 init_from=RUN data.root=/data/DF2K data.val_root=/data/Set5
# Published: 38.37 dB on Set5 at ×2
# Proof:     none; this code has not trained it to the end
# Cost:      5.8 million patches of 64×64: a quarter of the first stage's work
defaults: [div2k_rcan, _self_]

data:
  patch_size: 64
  batch_size: 144

optimizer:
  lr: 8.0e-4

trainer:
  max_steps: 40000
