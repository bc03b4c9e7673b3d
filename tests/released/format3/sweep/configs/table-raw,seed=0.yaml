format: 3
name: table
method: raw
seed: 0
out: sweep/table-raw,seed=0
data:
  source: table
  options: {}
  path: people.csv
  sheet: null
  file_column: null
  worksheet: null
  encoding: null
  sensitive:
  - sex
  continuous: false
  sensitive_as_input: false
  label:
  - repaid
  positive: null
  drop: []
  keep: []
  screen: true
  categorical: []
  missing: []
  not_missing: []
  decimal: null
  day_first: null
  on_missing_sensitive: refuse
  known_fraction: 1.0
  min_group_size: 10
  bins: 2
  on_bad_image: refuse
  purpose: probe
  skew: null
  split_seed: 0
  split_column: null
  id_column: null
  test_fraction: 0.2
  fold: 0
  val_fraction: 0.3
  image_size: 64
  crop: null
  image_bits: null
  pack_size: null
  pack_format: raw
  loader: auto
  cache_dir: null
views:
  crop_scale:
  - 0.08
  - 1.0
  crop_ratio:
  - 0.75
  - 1.3333333333333333
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  greyscale: 0.0
  blur: 0.0
  blur_sigma:
  - 0.1
  - 2.0
  rotation: 0.0
  shear: 0.0
  zoom:
  - 1.0
  - 1.0
  shift: 0.0
  elastic: 0.0
  gamma:
  - 1.0
  - 1.0
  erase: 0.0
  noise: 0.25
  corruption: 0.0
  neighbours: 0
model:
  encoder: mlp
  options: {}
  weights: null
  mean: null
  std: null
  backbone: null
  fine_tune: false
  width: 4
  depth: 2
  projector_hidden: 4
  projector_dim: 4
loss:
  temperature: 0.25
  objective: infonce
  align: mmd
  align_weight: 5.0
  reconstruction: 0.0
  terms: {}
cluster:
  k: null
  temperature: 0.1
  start: 0.7
  contrastive_weight: 1.0
  sinkhorn_weight: 1.0
  regulariser: entropy
  regulariser_weight: 0.3
  align: false
  self_labelling: 0
  pair_groups: false
hide:
  strength: 1.0
  dim: 16
  codes: null
  max_dp: null
distill:
  teacher: facebook/dinov2-small
  teacher_size: 112
train:
  epochs: 3
  max_steps: null
  batch_size: 64
  batches: mixed
  chunk_size: null
  norm_rows: null
  optimizer: adam
  lr: 0.001
  weight_decay: 0.01
  momentum: 0.9
  clip_norm: null
  schedule: constant
  warmup_epochs: 0.0
  device: cpu
  precision: fp32
  compile: false
  threads: 1
  checkpoint_every: 5000
  log_every: 100
  trackers: []
  timeout: 600.0
  max_requeues: 20
eval:
  probe: linear
  label_fraction: 1.0
  max_rows: 200000
  balanced: false
  erase: true
  max_dp: 0.2
  max_eo: null
  max_eopp: null
  min_impact_ratio: null
  min_recall: null
  confidence: null
  budget_groups: intersections
  every: null
  leakage: true
  report: false
