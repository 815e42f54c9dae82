features:
  id: int64
  name: string
