"""Attention over a window, the tokens that each head keeps in few bits, and a GDN state for the rest."""
