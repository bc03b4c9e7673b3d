# Trains from scratch on your own images. Set data.path, data.sheet, data.sensitive and data.label.
# The encoder is small enough for a CPU. With a GPU, try model.encoder=resnet50 and data.image_size=128.
data: {source: images, image_size: 64}
views: {crop_scale: [0.3, 1], greyscale: 0.2}
model: {encoder: convnet, width: 32, depth: 4, projector_hidden: 256}
train: {epochs: 30, batch_size: 128, lr: 2e-3, schedule: cosine, log_every: 20}
