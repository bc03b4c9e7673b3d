# Trains on a subset of some 5,000 of CelebA's faces, in about five minutes on two cores.
# The settings were chosen on training and validation rows.
extends: images
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling], image_size: 32}
views: {crop_scale: [0.4, 1], jitter: 1, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, greyscale: 0.5}
model: {width: 48, depth: 3}
loss: {temperature: 0.05}
train: {epochs: 55, lr: 5e-4}
