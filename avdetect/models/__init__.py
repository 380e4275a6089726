"""The detector networks, their configs and their serialization."""
