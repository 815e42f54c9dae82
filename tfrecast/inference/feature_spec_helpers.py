"""Source code of the functions that the generated `parse` may call, by name."""

HELPERS = {
    "infer_shape": '''
def infer_shape(count, dims):
    """Returns the shape of `count` values, inferring the size of a -1 in `dims`."""
    dims = tf.stack([tf.cast(size, tf.int64) for size in dims])
    inferred_size = tf.cast(count, tf.int64) // tf.maximum(tf.reduce_prod(tf.abs(dims)), 1)
    return tf.where(dims < 0, inferred_size[..., None], dims)
''',
    "get_axis_size": '''
def get_axis_size(value, axis):
    """Returns the size of `axis`, or -1 if `value` is empty, since it may then be a null."""
    is_ragged = isinstance(value, tf.RaggedTensor)
    shape = value.bounding_shape() if is_ragged else tf.shape(value, tf.int64)
    return tf.where(tf.reduce_all(shape[: axis + 1] > 0), shape[axis], -1)
''',
    "pad_values": """
def pad_values(values, count, pad):
    return tf.concat([values, tf.fill([count - tf.size(values)], pad)], 0)
""",
    "make_ragged_rows": '''
def make_ragged_rows(values, shapes):
    """Splits flat `values` into one row for each of `shapes`."""
    counts = tf.math.cumprod(shapes, axis=1, exclusive=True)
    lengths = [tf.repeat(shapes[:, axis], counts[:, axis]) for axis in range(shapes.shape[1])]
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths)
''',
    "stack_ragged_steps": '''
def stack_ragged_steps(parse_step, steps, dtype, rank):
    """Stacks steps whose sizes may differ."""

    def to_ragged(value):
        if isinstance(value, tf.RaggedTensor):
            return value.with_values(to_ragged(value.values))
        if value.shape.rank == 1:
            return value
        return tf.RaggedTensor.from_tensor(value, ragged_rank=value.shape.rank - 1)

    spec = tf.RaggedTensorSpec([None] * rank, dtype, ragged_rank=rank - 1)
    return tf.map_fn(lambda step: to_ragged(parse_step(step)), steps, fn_output_signature=spec)
''',
    "is_stored": '''
def is_stored(serialized, key, step=None):
    """Returns whether `key` is present. tf.io parses an absent list as an empty one."""

    def get_field(message, kind, name):
        return tf.io.decode_proto(message, "tensorflow." + kind, [name], [tf.string]).values[0]

    def get_value(section, kind, name, entry):
        message = tf.strings.reduce_join(get_field(serialized, "SequenceExample", section))
        entries, entry = get_field(message, kind, name), kind + "." + entry
        is_match = get_field(entries, entry, "key") == key
        return tf.strings.reduce_join(tf.boolean_mask(get_field(entries, entry, "value"), is_match))

    if step is None:
        return get_value("context", "Features", "feature", "FeatureEntry") != ""
    steps = get_value("feature_lists", "FeatureLists", "feature_list", "FeatureListEntry")
    return get_field(steps, "FeatureList", "feature")[step] != ""
''',
}
