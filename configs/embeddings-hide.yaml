# Hide the attribute in your own embeddings. Set data.path=x.npy, data.sheet=rows.csv and data.sensitive; or
# data.path to a Parquet file with a list column.
extends: table-hide
data: {source: embeddings}
views: {noise: 0.05}
model: {encoder: transport}
hide: {dim: 32, codes: null} # several tasks need more values than a codebook has
