# Trains a small encoder on UTKFace, in about five minutes on two cores.
extends: images
data: {source: utkface, sensitive: white, label: age>=35, image_size: 32}
views: {crop_scale: [0.4, 1], greyscale: 0.1, hue: 0.05}
train: {epochs: 16, batch_size: 256}
