"""Measures any causal language model: perplexity, closeness to a teacher, recall and cache size."""

from .evaluation import evaluate
from .results import Evaluation

__all__ = ["Evaluation", "evaluate"]
