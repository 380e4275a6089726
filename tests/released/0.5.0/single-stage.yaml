architecture: hashformer
recipe: {size: 32}
network:
  stems:
    tubelets: {kind: tubelets, field: 32, patch: 8, tubelet: 2}
    spectrogram: {kind: spectrogram-steps}
    lips: {kind: lips}
    movement: {kind: movement, share: 0.3}
  depth: 1
  width: 8
  heads: 2
  head_size: 4
  inner: 16
  bits: 8
  centre_steps: true
decision: {min_seconds: 1.5, false_alarms: 0.4, misses: 0.4}
data: {windows: 2, stream_dropout: 0.25}
objective: {kind: hashformer}
training: {epochs: 2, samples: 24, batch_size: 8, probe_samples: 16, rate: 0.01, precision: 32-true}
