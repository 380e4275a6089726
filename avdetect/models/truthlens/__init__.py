"""TruthLens: a detector of small AI-generated images."""
