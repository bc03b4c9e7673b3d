config: table.yaml
out: sweep
grid: {method: [raw]}
