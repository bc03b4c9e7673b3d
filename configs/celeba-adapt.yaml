# Adapts DINOv2 on CelebA's faces, so that sex drives its features less.
extends: images-adapt
data: {source: celeba, sensitive: Male, label: [Attractive, Wavy_Hair, Smiling]}
eval: {max_rows: 6000} # on a CPU, embedding all training rows for the probe would take longer than training
