# Large pretrained stems with LoRA, trained jointly with the transformer. It requires a GPU and a large dataset.
extends: hashformer
without_init:
  network:
    stems:
      frames: {backbone: facebook/dinov2-base, depth: null, tune: low-rank, field: 224, cells: 8}
      seams: null
      texture: {share: 0}
      speech: {backbone: openai/whisper-small, depth: 8, tune: low-rank, share: 0}
      spectrum: {backbone: timm/resnet50.a1_in1k, depth: 4}
    depth: 4
    width: 384
    heads: 6
    head_size: 64
    inner: 1024
    fusion_tokens: 4
stem_training: null
head_training: null
training: {kept_samples: null, epochs: 20, samples: null, batch_size: 32, rate: 3.0e-4, backbone_rate: 1.0e-4}
