extends: single-stage.yaml
head_training:
  movement: {epochs: 1}
training: {kept_samples: 16}
calibrate: false
