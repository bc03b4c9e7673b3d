# Distils DINOv2 on your own images into a small, fast and fair encoder.
# Set data.path, data.sheet and data.sensitive.
method: distill
data: {source: images, image_size: 32}
views: {crop_scale: [0.8, 1], crop_ratio: [0.9, 1.1], jitter: 0} # the teacher's targets describe the whole, plain image
model: {encoder: layoutnet, width: 24, depth: 3, projector_hidden: 384}
hide: {dim: 64}
train: {epochs: 10, batch_size: 128, optimizer: adamw, lr: 6e-3, weight_decay: 0.05, schedule: cosine, warmup_epochs: 0.5}
