features:
  id: int64
  product: string
  stars: {dtype: uint8, min: 1, max: 5}
  price: {dtype: float32, nullable: true}
  tokens: {dtype: int32, shape: [-1]}
