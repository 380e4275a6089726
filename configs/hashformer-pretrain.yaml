# Pre-training on real clips. The manifest needs only a `path` column. Continue from it with --init.
# The tasks are lip-speech matching, masked token prediction and localization of self-blends.
extends: hashformer
data: {unlabelled: true, pseudo_share: 1, pseudo_kinds: [face, mouth, voice]}
