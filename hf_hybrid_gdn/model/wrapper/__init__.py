"""Adopting the teacher's decoder: hooks, masks, norms and generation."""
