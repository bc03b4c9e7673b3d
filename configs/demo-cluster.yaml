# Clusters the demo's tinted digits by digit, and not by tint. This is what `ccl cluster demo` runs.
extends: demo
method: cluster
data: {purpose: cluster, label: digit}
views: {crop_scale: [0.8, 1], rotation: 15, shear: 0.2, elastic: 0.04}
cluster: {k: 10}
