# Tinted digits, which need no download. The tint is the group, and in training a shortcut to the label.
data: {source: demo, sensitive: tint, label: digit>=5, image_size: 16}
views: {crop_scale: [0.6, 1], flip: 0, hue: 0.02, saturation: 0.2}
model: {encoder: convnet, width: 32, depth: 3, projector_hidden: 128, projector_dim: 64}
train: {epochs: 30, batch_size: 130, lr: 3e-3, schedule: cosine, warmup_epochs: 1, log_every: 10}
