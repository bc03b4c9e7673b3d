# PACS, with the drawing style as the site. data.path holds style/class/file, or an archive of that.
extends: images-adapt
data: {source: pacs, sensitive: style, label: class, test_fraction: 0.375}
