# TruthLens's published recipe.
architecture: truthlens
data: {windows: 1, augmentation: flips}
objective: {kind: bce, gate_entropy: 0.3, gate_decay: 0.9, gate_floor: 0.05}
training:
  epochs: 50
  batch_size: 64
  rate: 3.0e-4
  final_rate: 1.0e-6
  weight_decay: 1.0e-4
  warmup: 0
  clip: 1.0
  patience: 5
