# An output schema for demo.yaml: it drops two columns, renames a key, pads and re-encodes.
features:
  tokens: {dtype: uint16, encoding: raw, shape: [16], pad: 0}
  price: {dtype: float32, default: 0}
  stars: {key: label, dtype: int64}
