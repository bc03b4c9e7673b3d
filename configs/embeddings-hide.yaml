# Hides the attribute in your own embeddings. Set data.path=x.npy, data.sheet=rows.csv and data.sensitive.
# Instead of those two files, data.path may name a Parquet file with a column of lists.
extends: table-hide
data: {source: embeddings}
views: {noise: 0.05}
model: {encoder: transport}
hide: {dim: 32, codes: null} # a codebook has too few values to serve several tasks
