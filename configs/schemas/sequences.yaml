# A SequenceExample. Under sequence_features, the options describe one step.
features:
  clip: string
sequence_features:
  audio: {dtype: uint8, encoding: raw, shape: [4]}
  words: {dtype: string, shape: [-1], nullable: true}
