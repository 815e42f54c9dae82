# A float list holds float32, so a double keeps all its digits only as raw bytes or as a tensor.
features:
  widened: float64                             # from a float list: exact, but only float32's digits
  raw: {dtype: float64, encoding: raw}         # np.float64(x).tobytes()
  tensor: {dtype: float64, encoding: tensor}   # tf.io.serialize_tensor(x)
