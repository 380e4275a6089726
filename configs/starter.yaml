# The bundled model: the default config, set up to generalize to unseen sources.
# scripts/train_starter.py builds its manifest and trains it.
extends: hashformer
without_init:
  conditions: [call]
  decision: {false_alarms: 0.05, margin: 0.25}
data: {audio_only_share: 0.35, val_reencoded: true}
stem_training:
  frames: {epochs: 8, samples: 10240, patience: 8}
  seams: {epochs: 5, samples: 8192}
  spectrum: {epochs: 4, samples: 8192}
head_training:
  texture: {epochs: 3, batch_size: 32, weight_decay: 0.02, plain_samples: 14336, plain_repeats: 2}
  speech: {epochs: 4, plain_samples: 8192}
# One epoch only, because selecting the best of several would overfit the validation noise.
training: {kept_samples: 16384, plain_samples: 6144, extra_speakers: 20, batch_size: 32, epochs: 1, samples: 12288}
