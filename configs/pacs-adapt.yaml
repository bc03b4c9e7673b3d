# Adapts DINOv2 on PACS, with the drawing style as the attribute.
# Set data.path to a folder that is laid out as style/class/file, or to an archive of that folder.
extends: images-adapt
data: {source: pacs, sensitive: style, label: class, test_fraction: 0.375}
