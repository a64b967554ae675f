"""What the layers keep in Transformers' caches."""
