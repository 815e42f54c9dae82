# Named dimensions: the pixels must match the height and width, and the labels the boxes.
features:
  height: int32
  width: int32
  pixels: {dtype: uint8, encoding: raw, shape: [height, width, 3]}
  boxes: {key: image/boxes, dtype: float32, shape: [objects, 4], min: 0, max: 1}
  labels: {dtype: int64, shape: [objects]}
ignore: ["debug/*"]
