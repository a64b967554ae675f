"""A sliding window joined with a GDN state."""
