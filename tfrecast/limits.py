"""Input limits, listed in docs/limits.md. Input that exceeds one is rejected immediately."""

MIB = 1 << 20

# Also limits the expanded size of one record. Keeps every offset in a block within 32 bits.
MAX_RECORD_BYTES = 1024 * MIB
MAX_YAML_BYTES = 16 * MIB
# Counted after aliases are expanded.
MAX_YAML_NODES = 1_000_000
MAX_YAML_DEPTH = 32
MAX_RANK = 16
# Levels of a SQL expression's parse tree.
MAX_EXPRESSION_DEPTH = 256
# Copies of one subexpression after DuckDB has expanded its built-in macros.
MAX_MACRO_COPIES = 1024
MAX_INFERRED_KEYS = 50_000
# Shard names have five digits, or six at this count.
MAX_SHARDS = 1_000_000
# Directories that contain shards, summed over all splits.
MAX_PARTITIONS = 10_000
# The limit of common file systems.
MAX_DIRECTORY_NAME_BYTES = 255
MAX_SPLITS = 1000
# Applies separately to dataset_info.json, features.json and each label file.
MAX_TFDS_METADATA_BYTES = 64 * MIB
# Paths from the brace expansion of one --input.
MAX_ALTERNATIVES = 10_000
