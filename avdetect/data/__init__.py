"""Manifests, importers, splits, the window cache, sampling and augmentation."""
