# The same 100 x 100 image as writers store it. The encoding must match how it was written.
features:
  from_int64s: {dtype: uint8, shape: [100, 100]}                    # 10,000 values in an int64 list
  from_bytes: {dtype: uint8, encoding: raw, shape: [100, 100]}      # image.tobytes()
  from_tensor: {dtype: uint8, encoding: tensor, shape: [100, 100]}  # tf.io.serialize_tensor(image)
