# @package _global_
# imagenet_mixup, learning from a pretrained teacher as well as from the labels
#
# Source:    Hinton et al., "Distilling the Knowledge in a Neural Network" (2015), as "Bag of Tricks" uses it
# Command:   python train.py recipe=imagenet_distill data.root=/data/imagenet
# Published: 79.29% top-1 with all of that paper's tricks, which include a changed ResNet-50 and another teacher
# Proof:     none; this code has not trained it to the end
# Cost:      that of imagenet_mixup, plus the teacher's forward pass in each step
defaults: [imagenet_mixup, _self_]

# For a teacher that you trained yourself, give teacher.checkpoint=RUN.
teacher:
  name: timm/resnet50.a1_in1k
