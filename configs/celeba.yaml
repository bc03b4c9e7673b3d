# CelebA with the CCL paper's settings (its appendix B.5).
# The paper gives no image size and no views, so the views are SimCLR's.
data:
  source: celeba
  sensitive: Male
  label: [Attractive, Wavy_Hair, Smiling]
  image_size: 128
views: {brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, greyscale: 0.2, blur: 0.5}
model: {encoder: resnet50, projector_hidden: 2048, projector_dim: 128}
loss: {temperature: 0.25}
train: {epochs: 100, batch_size: 256, optimizer: adam, lr: 3e-4, weight_decay: 1e-6}
eval: {probe: mlp, max_rows: 200000}
