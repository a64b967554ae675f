"""The one way from the model to the rest of hf_hybrid_gdn.

This folder is saved beside the weights, and must run where the package is not installed. Converting, writing a card
and pushing are methods of the model all the same, so they look the package up when they are called.
"""

import importlib
import importlib.util
from types import ModuleType

_PACKAGE = "hf_hybrid_gdn"


def package_module(name: str) -> ModuleType | None:
    """A module of the installed package, such as `"publish.card"`, or None if the package is not installed."""
    if importlib.util.find_spec(_PACKAGE) is None:
        return None
    return importlib.import_module(f"{_PACKAGE}.{name}")
