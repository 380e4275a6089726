# SHIELD-V for short clips: two-second windows cover the full clip, which must last at least one second.
extends: shield-v-card
recipe: {frames: 4, min_seconds: 1, timeline: true}
data: {windows: 3}
# For a small dataset, the CNN's learning rate is higher than the model card's, and the other layers' is lower.
training: {epochs: 14, batch_size: 8, accumulate: 1, rate: 1.0e-4, backbone_rate: 3.0e-4, patience: 10}
