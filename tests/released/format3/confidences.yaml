config: table.yaml
select: eopp
set: {method: raw, eval: {max_dp: 0.9, leakage: false}}
grid: {eval.confidence: [null, 0.95]}
out: confidences
