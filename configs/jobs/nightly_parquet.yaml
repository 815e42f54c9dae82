# Rebuilds a Parquet table. A failed run keeps the existing output and reports in demo/nightly.meta/failed.
input: demo/data
schema: configs/schemas/demo.yaml
output: demo/nightly
overwrite: true
compression: zstd
shard_size: 256MB
max_rejects: 0.1%
min_rows: 5000
