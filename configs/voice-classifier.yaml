# A baseline voice classifier: a small head on a Whisper, wav2vec 2.0, HuBERT or WavLM encoder.
architecture: stem
without_init:
  recipe: {crop_frames: [12], size: 14}  # the model uses no pixels, so this keeps the cache small
  network:
    stem: {kind: speech, backbone: facebook/wav2vec2-base-960h, depth: 4, head_width: 128, tokens: false}
  decision: {min_seconds: 1.5, temperature: 2}
data: {windows: 5, augmentation: sharing}
objective: {kind: stem}
training: {epochs: 8, rate: 1.0e-3}
