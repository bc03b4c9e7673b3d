extends: demo
data: {image_size: 8, test_fraction: 0.05, loader: memmap}
eval: {report: false}
model: {width: 4, depth: 2, projector_hidden: 4, projector_dim: 4}
train: {epochs: 3, batch_size: 64, threads: 1, device: cpu, precision: fp32}
