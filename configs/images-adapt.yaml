# A fairer DINOv2 that is still DINOv2. Set data.path, data.sheet and data.sensitive; model.encoder names another network.
# With GPUs, set data.image_size to the size that you serve at, and raise train.batch_size and train.steps.
method: adapt
data: {source: images, image_size: 112}
views: {plain_first: true, crop_scale: [0.3, 1], jitter: 0} # other colours would hide the groups from the alignment
model: {encoder: facebook/dinov2-small, train_blocks: 2}
loss: {temperature: 0.2}
train:
  epochs: null
  steps: 100
  batch_size: 64
  optimizer: adamw
  lr: 3e-4
  pretrained_lr: null # this lr is made for pretrained weights
  weight_decay: 0
  schedule: cosine
  warmup_epochs: 0.5
