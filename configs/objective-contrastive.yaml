# An unweighted contrastive loss on pooled tokens.
extends: hashformer
objective: {alignment: contrastive}
