# Distils DINOv2 on CelebA's faces into an encoder of under a million weights, whose features sex drives less.
extends: images-distill
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling], image_size: 48}
model: {depth: 4}
train: {epochs: 30}
