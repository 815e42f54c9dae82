# A shuffled, re-encoded training set in shards of equal length.
input: demo/data
schema: configs/schemas/demo.yaml
output_schema: configs/schemas/training.yaml
output: demo/train
overwrite: true
format: tfrecord
compression: gzip
num_shards: 8
shuffle_seed: 42
