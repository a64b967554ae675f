"""Trains the started layers: each on its own against its attention layer, then all together on the KL."""
