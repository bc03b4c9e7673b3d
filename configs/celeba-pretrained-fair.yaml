# The task and the limit of celeba-fair, on the frozen features of a ResNet-18 that was trained on ImageNet.
extends: celeba-fair
data: {image_size: 160}
views: {noise: 0.5}
model: {backbone: resnet18.a1_in1k, encoder: mlp, width: 256, depth: 2}
loss: {temperature: 0.25, align_weight: 5, reconstruction: 0.1}
train: {lr: 2e-3}
