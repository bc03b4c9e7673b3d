# A fairer DINOv2 that is still DINOv2. Set data.path, data.sheet and data.sensitive, and model.encoder for another network.
# With a GPU, set data.image_size to the size that you serve at.
method: adapt
data: {source: images, image_size: 112}
views: {crop_scale: [0.4, 1], greyscale: 0.2}
model: {encoder: facebook/dinov2-small, train_blocks: 2}
loss: {temperature: 0.2}
train: {epochs: 4, batch_size: 32, optimizer: adamw, lr: 3e-4, pretrained_lr: null, weight_decay: 0, schedule: cosine, warmup_epochs: 0.3}
