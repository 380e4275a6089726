# A speech encoder with low-rank adapters. For a GPU; scripts/train_encoders.py runs this.
architecture: stem
without_init:
  recipe: {fps: 8, frames: 8, crop_frames: [4], photographs: true}  # face-encoder's, so that both share a cache
  network:
    stem: {kind: speech, backbone: openai/whisper-small, depth: 6, tune: low-rank, rank: 32, head_width: 128, tokens: false}
  decision: {min_seconds: 1.5, temperature: 2}
data: {windows: 5, streams: [audio], augmentation: sharing, val_reencoded: true}
objective: {kind: stem}
training: {epochs: 8, samples: 20480, batch_size: 64, rate: 5.0e-4, backbone_rate: 2.0e-4, patience: 8}
