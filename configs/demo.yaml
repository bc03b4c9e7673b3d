# Tinted digits, which need no download.
# The tint is the attribute, and among the training rows it is a shortcut to the label.
data: {source: demo, sensitive: tint, label: digit>=5, image_size: 16, val_fraction: 0.25}
views: {crop_scale: [0.6, 1], flip: 0, jitter: 0} # colour jitter would itself remove the shortcut
loss: {temperature: 0.5, align_weight: 1} # a greater weight would erase the label along with the tint
model: {encoder: convnet, width: 16, depth: 4, projector_hidden: 128, projector_dim: 64}
train: {epochs: 30, batch_size: 108, lr: 3e-3, schedule: cosine, warmup_epochs: 1, log_every: 10}
