# Scalars with defaults, a list of exactly two strings, and a list of any length.
features:
  name: {dtype: string, default: ""}
  age: {dtype: int32, default: 0, min: 0}
  height: {dtype: float32, default: 0}
  parents: {dtype: string, shape: [2], default: ["", ""]}
  likes: {dtype: string, shape: [-1], default: []}
