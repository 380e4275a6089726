# No alignment or distillation loss.
extends: hashformer
objective: {alignment: none, distillation_weight: 0}
