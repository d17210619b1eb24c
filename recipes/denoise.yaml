# @package _global_
# Removes noise and JPEG artefacts at a photo's own size, after minutes on a CPU
#
# Source:   Real-ESRGAN's compact network, trained on noise of unknown strength as the blind DnCNN is (Zhang et
#           al., 2017), and with L1
# Command:  python train.py recipe=denoise data.root=~/photos
# Proof:    trained: 28.95 dB on seven of Set12 with noise of σ = 25, from 20.38, after training on 118 photos. DnCNN,
#           which is seven times as large and trained for that σ alone, has 30.21
# Cost:     about ten minutes on one CPU core
defaults:
  - /schedule/polynomial
  - _self_

task: super_resolution

model:
  name: spandrel/Compact
  args: {num_feat: 32, num_conv: 8}

data:
  scale: 1
  patch_size: 32
  batch_size: 12

augment:
  grey: 0.3

degrade:
  noise: [0, 50]
  jpeg: [40, 95]
  skip: 0.35

scoring:
  color: rgb  # As in papers on denoising. Luma would hide colour noise.

optimizer:
  name: muon  # In a run this short it learns more from each step than Adam.
  lr: 0.003
  momentum: 0.9

schedule:
  warmup: 300

trainer:
  max_steps: 5700
  val_check_interval: 1900

checkpointing:
  best: last  # The rate ends at 0, and the validation set may be a benchmark.
