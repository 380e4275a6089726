"""Input recipes, which split media into each detector's windows. This package does not import torch."""
