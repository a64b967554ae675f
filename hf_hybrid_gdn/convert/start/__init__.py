"""Starts a GDN layer in closed form from the teacher's attention: phase 1 of Taylor-Calibrate."""
