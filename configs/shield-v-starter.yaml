# The bundled SHIELD-V, with the starter's face clips, blends and augmentation. scripts/train_starter.py trains it.
extends: shield-v
data: {windows: 2, augmentation: sharing, pseudo_share: 0.8, pseudo_kinds: [face, mouth]}
training: {epochs: 3, samples: 1024, batch_size: 16, rate: 2.0e-4, backbone_rate: 4.0e-4}
decision: {false_alarms: 0.05, temperature: 2}
conditions: [call]
