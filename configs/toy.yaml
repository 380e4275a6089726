# A HashFormer small enough to train in seconds, from random weights. The demo and the tests use it.
architecture: hashformer
without_init:
  recipe: {size: 64}
  network:
    stems:
      tubelets: {kind: tubelets, field: 64, patch: 8, tubelet: 2}
      spectrogram: {kind: spectrogram-steps}
      lips: {kind: lips}
    width: 32
    heads: 2
    head_size: 16
    inner: 64
  # The error rates are high because the validation split has only three people.
  decision: {min_seconds: 1.5, false_alarms: 0.25, misses: 0.15}
data: {windows: 2, stream_dropout: 0.25}
objective: {kind: hashformer}
training: {epochs: 4, samples: 128, rate: 0.005, betas: [0.9, 0.95], precision: 32-true}
