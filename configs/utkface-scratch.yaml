# Trains on UTKFace with no pretrained weights, in about three minutes on two cores.
extends: utkface-small
data: {image_size: 48}
views: {crop_scale: [0.5, 1]}
model: {encoder: layoutnet, width: 24, depth: 3}
loss: {temperature: 0.1}
train: {epochs: 6, batch_size: 128}
