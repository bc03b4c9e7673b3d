# Adapts DINOv2 on UTKFace, so that race drives its features less.
extends: images-adapt
data: {source: utkface, sensitive: white, label: age>=35}
eval: {max_rows: 6000} # on a CPU, embedding all training rows for the probe would take longer than training
