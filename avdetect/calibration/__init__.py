"""Calibration: `runner` scores the validation clips, and `fitting` turns their logits into decisions."""
