# Weighted forgery alignment: a contrastive loss with weighted labels, on hash codes.
extends: hashformer
objective: {alignment: wfa}
