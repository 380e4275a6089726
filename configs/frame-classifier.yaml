# A baseline face classifier: an image model on single crops. Any timm model can be the backbone.
architecture: stem
without_init:
  recipe: {crop_frames: [12]}
  network:
    stem: {kind: image, backbone: timm/resnet18.a1_in1k, tune: all, cells: 1}
  decision: {min_seconds: 1.5, temperature: 2}
data: {windows: 5, augmentation: sharing}
objective: {kind: stem, token_weight: 0}
training: {epochs: 8, rate: 1.0e-3, backbone_rate: 3.0e-4}
