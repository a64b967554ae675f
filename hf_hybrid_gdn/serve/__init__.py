"""Serves a student: through Transformers' own server, or as a plug-in of vLLM."""
