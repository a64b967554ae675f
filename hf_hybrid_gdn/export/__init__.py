"""Writing a student as a stock architecture, or as a GGUF file."""

from .exporting import Export, export

__all__ = ["Export", "export"]
