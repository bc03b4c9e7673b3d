# Clusters the digits of MNIST and USPS together, by digit and not by the dataset that they come from.
method: cluster
data: {source: mnist-usps, purpose: cluster, sensitive: domain, label: digit, image_size: 16}
views:
  crop_scale: [1, 1]
  crop_ratio: [1, 1]
  flip: 0
  jitter: 0
  rotation: 12
  shear: 0.25
  zoom: [0.75, 1.3]
  shift: 0.05
  elastic: 0.05
  gamma: [0.4, 2.5]
  erase: 0.8 # without this, sevens with a crossbar are clustered with the twos
model: {encoder: convnet, width: 32, depth: 3, projector_hidden: 256, projector_dim: 32}
loss: {temperature: 1}
cluster: {k: 10, start: 0.9, self_labelling: 3}
train: {epochs: 12, batch_size: 256, lr: 6e-3, schedule: cosine, warmup_epochs: 0.2, log_every: 20}
