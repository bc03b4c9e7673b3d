# Black digits on a background whose colour is a continuous attribute. Set data.path to MNIST's folder.
method: ccl-align # CCL alone lets the encoder see the digit, but leaves the colour in it
data: {source: color-mnist, sensitive: [red, green, blue], continuous: true, label: digit, image_size: 16, pack_size: 28}
views: {crop_scale: [0.4, 1], flip: 0, jitter: 0} # colour jitter would itself remove the shortcut
model: {encoder: convnet, width: 16, depth: 4, projector_hidden: 256, projector_dim: 64}
loss: {temperature: 0.1}
train: {epochs: 4, weight_decay: 1e-3, batch_size: 256, lr: 3e-3, schedule: cosine, warmup_epochs: 0.2}
eval: {max_rows: 10000}
