"""Decides what stays softmax attention."""
