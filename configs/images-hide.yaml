# Hides the attribute in DINOv2's features of your own images. Set data.path, data.sheet and data.sensitive.
# With a GPU, try data.image_size=224 and model.fine_tune=true.
extends: embeddings-hide
data: {source: images, image_size: 112}
views: {crop_scale: [0.7, 1], jitter: 0} # these views are used only with model.fine_tune
model: {backbone: facebook/dinov2-small}
