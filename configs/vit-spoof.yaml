# The anti-spoofing ViT's published recipe: eight augmented copies of each live image and two of each spoof.
architecture: vit-spoof
data: {windows: 1, augmentation: camera, variants: [8, 2]}
objective: {kind: focal, alpha: 0.25, gamma: 2.0}
training:
  epochs: 50
  batch_size: 128
  rate: 3.0e-4
  backbone_rate: 3.0e-4
  weight_decay: 0.05
  patience: 5
