# @package _global_
# The first run on few photos: a frozen DINOv2-small, and a whitening that is fitted to its cached features
#
# Source:   the weights are Meta's, from Oquab et al., "DINOv2" (2023)
# Command:  python train.py recipe=reid_frozen data.root=my_animals
# Proof:    trained: mAP 0.23 on held-out nyala, where the untrained network has 0.12 (docs/benchmarks.md)
# Cost:     one pass over the photos, which is minutes on a CPU, and seconds for each later run
task: reid

model:
  name: facebook/dinov2-small
  pretrained: true
  whiten: true

data:
  batch_size: 32
  image_size: 224

# An animal's two flanks differ, and a mirrored image would miss the cache.
augment:
  flip: 0

# The fit is all the training there is. One step that changes nothing lets the run end like any other.
optimizer:
  lr: 0.0

trainer:
  max_steps: 1
  precision: 32-true

# Training identities choose the whitening, so the validation set selects nothing.
checkpointing:
  best: last
