# Adapts DINOv2 on your own images, so that the attribute drives its features less. The architecture stays the same.
# Set data.path, data.sheet and data.sensitive. To adapt another network, name it in model.encoder.
# With GPUs, set data.image_size to the size that you serve at, and raise train.batch_size and train.steps.
method: adapt
data: {source: images, image_size: 112}
views: {plain_first: true, crop_scale: [0.3, 1], jitter: 0} # jitter would hide the groups from the alignment
model: {encoder: facebook/dinov2-small, train_blocks: 2}
loss: {temperature: 0.2}
train:
  epochs: null
  steps: 100
  batch_size: 64
  optimizer: adamw
  lr: 3e-4
  pretrained_lr: null # the lr above is already meant for pretrained weights
  weight_decay: 0
  schedule: cosine
  warmup_epochs: 0.5
