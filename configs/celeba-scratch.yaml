# Trains on a subset of CelebA with no pretrained weights, in about two minutes on two cores.
extends: celeba-small
data: {image_size: 48}
views: {crop_scale: [0.5, 1]}
model: {encoder: layoutnet, width: 32, depth: 2}
loss: {temperature: 0.1}
train: {epochs: 15, lr: 5e-4}
