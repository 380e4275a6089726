# DINOv2 with low-rank adapters on single face crops. For a GPU; scripts/train_encoders.py runs this.
architecture: stem
without_init:
  recipe: {fps: 8, frames: 8, crop_frames: [4], photographs: true}
  network:
    stem: {kind: image, backbone: facebook/dinov2-small, tune: low-rank, rank: 32, field: 224, cells: 8}
  decision: {min_seconds: 1.5, temperature: 2}
data:
  windows: 5
  streams: [video, landmarks]  # a self-blend needs the landmarks
  augmentation: sharing
  val_reencoded: true
  pseudo_share: 0.8
  pseudo_kinds: [face, mouth]
objective: {kind: stem}
training: {epochs: 8, samples: 20480, batch_size: 64, rate: 5.0e-4, backbone_rate: 2.0e-4, patience: 8}
