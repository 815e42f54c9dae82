# Two ways to declare a list of integers. Without a shape, a feature must hold exactly one value.
features:
  variable: {dtype: int64, shape: [-1]}
  padded: {dtype: int64, shape: [8], pad: 0}
