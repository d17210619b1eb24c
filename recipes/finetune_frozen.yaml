# @package _global_
# The first run on your own photos: a frozen DINOv2-small, and a head fitted to its cached features
#
# Source:   the weights are Meta's, from Oquab et al., "DINOv2" (2023)
# Command:  python train.py recipe=finetune_frozen data.root=my_photos
# Proof:    trained: top-1 0.94 from 1,000 photos of clothes; with data.multi_label, mAP 0.96 on scenes
#           (docs/benchmarks.md)
# Cost:     one pass over the photos, which is minutes on a CPU, and seconds for each later run
task: classification

# Every class counts alike, however rare. To weight the rare ones in the fit too, set data.balance.
monitor: val/balanced_accuracy

model:
  name: facebook/dinov2-small
  pretrained: true

head:
  fit: true

# best.ckpt keeps features of the training images, so that `predict` can tell an image that is unlike all of them.
confidence:
  references: 2000

data:
  batch_size: 32

# The fit is all the training there is. One step that changes nothing lets the run end like any other.
optimizer:
  lr: 0.0

trainer:
  max_steps: 1
  precision: 32-true
