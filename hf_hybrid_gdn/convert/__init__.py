"""Teacher -> parity -> text -> start -> align -> select -> polish -> student and report."""

from .pipeline import convert
from .recipe import Recipe

__all__ = ["Recipe", "convert"]
