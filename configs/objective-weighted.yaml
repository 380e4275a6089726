# A contrastive loss with weighted labels, without hashing.
extends: hashformer
objective: {alignment: weighted}
