# The published size, loss and optimizer, from random weights. It requires a large dataset and a GPU.
architecture: hashformer
without_init:
  recipe: {frames: 16, crop_frames: null}
  network:
    stems:
      tubelets: {kind: tubelets, field: 224, patch: 16, tubelet: 4}
      spectrogram: {kind: spectrogram-patches, spectrogram: published}
      landmarks: {kind: landmark-frames}
    depth: 6
    width: 512
    heads: 4
    head_size: 64
    inner: 1365
    geglu: true
    fusion_tokens: 16
    readout: fusion
    token_logits: false
    codes: windows
    shared_hash_head: true
  decision: {min_seconds: 1.5}
data:
  augmentation: sharing
  stream_dropout: 0.25
objective:
  kind: hashformer
  label_aware: false
  identity_mix: 0
  normalise_rows: false
  attention_temperature: 1
  classification_weight: 0.9
  alignment_weight: 0.012  # per pair: 0.1 × 0.2 × 0.6
  distillation_weight: 0.008  # 0.1 × 0.2 × 0.4
training:
  epochs: 50
  batch_size: 16
  rate: 1.875e-5  # 3e-4 × batch / 256
  betas: [0.9, 0.95]
  warmup: 500
  patience: 10
