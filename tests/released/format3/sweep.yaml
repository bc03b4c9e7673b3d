config: table.yaml
grid: {method: [raw]}
out: sweep
