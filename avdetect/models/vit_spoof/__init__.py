"""The anti-spoofing ViT: a detector of print and replay attacks."""
