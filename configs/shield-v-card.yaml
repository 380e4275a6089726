# SHIELD-V's published input format and training recipe. Clips must last at least ten seconds.
architecture: shield-v
data: {windows: 1, augmentation: conference}
training:
  seed: 42
  epochs: 30
  batch_size: 4
  accumulate: 8
  rate: 3.0e-4
  backbone_rate: 3.0e-5
  weight_decay: 0.01
  warmup: 0.05
  clip: 1.0
  patience: 5
decision: {false_alarms: 0.1}
