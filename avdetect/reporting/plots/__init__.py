"""Figures: curves, t-SNE plots and attention maps."""
