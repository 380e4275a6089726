# The default model. Its schedule suits a few hundred clips on a CPU; for a larger dataset, see starter.yaml.
architecture: hashformer
without_init:  # with --init, these settings come from the initial model
  recipe: {crop_frames: [3, 4, 5, 19, 20, 21], mouth: true}
  network:
    stems:
      frames: {kind: image, backbone: timm/mobilenetv3_large_100.ra_in1k, depth: 4, tune: all, field: 192, crops: [1, 4]}
      # It has no `share`, because its auxiliary head misclassifies smoothed skin as a blend.
      seams: {kind: image, backbone: timm/mobilenetv3_large_100.ra_in1k, depth: 4, tune: all, field: 192, crops: [1, 4], cells: 4}
      texture: {kind: texture, share: 0.5}
      mouth: {kind: mouth}
      speech: {kind: speech, backbone: openai/whisper-base, depth: 4, share: 0.6}
      spectrum: {kind: spectrogram-image, backbone: timm/mobilenetv3_large_100.ra_in1k, depth: 4, tune: all}
      lips: {kind: lips}
    centre_steps: true
    stem_dropout: 0.15
  decision: {min_seconds: 1.5, temperature: 2}
data:
  windows: 5
  val_windows: 3
  augmentation: sharing
  stream_dropout: 0.25
  pseudo_share: 0.8
  pseudo_kinds: [face, mouth]
objective:
  kind: hashformer
stem_training:
  frames: {epochs: 4, samples: 2048, rate: 1.0e-3, backbone_rate: 1.0e-3}
  seams: {epochs: 4, samples: 2048, rate: 1.0e-3, backbone_rate: 1.0e-3, real_share: 0.35, paired_only: true}
  spectrum: {epochs: 4, samples: 1024, rate: 1.0e-3, backbone_rate: 1.0e-3}
head_training:
  texture: {epochs: 10}
  speech: {epochs: 10}
training:
  kept_samples: 1536
  extra_speakers: 8
  epochs: 6
  samples: 1024
  rate: 1.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.05
