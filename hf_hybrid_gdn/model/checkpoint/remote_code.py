"""Writes `model/` beside the weights as the flat folder that `trust_remote_code=True` can load.

`ops/attention/kernels.py` becomes `ops_attention_kernels.py`. For that to work, a file here imports names from
modules, as in `from ..cache.layers import RecurrentLayer`, and never a module or a package itself.
"""

import re
from pathlib import Path

from .atomic import staged

_ROOT = Path(__file__).parents[1]
_MAIN_FILE = "modeling_hybrid_gdn.py"
_RELATIVE_IMPORT = re.compile(r"^(?P<indent> *)from (?P<dots>\.+)(?P<module>[\w.]+) import ", re.MULTILINE)
_OPTIONAL_IMPORT = re.compile(r"^import (triton|numba).*$", re.MULTILINE)
AUTO_MAP = {
    "AutoConfig": "configuration_hybrid_gdn.HybridGDNConfig",
    "AutoModel": "modeling_hybrid_gdn.HybridGDNModel",
    "AutoModelForCausalLM": "modeling_hybrid_gdn.HybridGDNForCausalLM",
    "AutoModelForSequenceClassification": "modeling_hybrid_gdn.HybridGDNForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_hybrid_gdn.HybridGDNForTokenClassification",
}


def _flattened(source: str, parts: tuple[str, ...]) -> str:
    """The `source` of the file whose path under `model/` has these `parts`."""

    def sibling_import(found: re.Match[str]) -> str:
        target = *parts[: -len(found["dots"])], *found["module"].split(".")
        return f"{found['indent']}from .{'_'.join(target)} import "

    source = _RELATIVE_IMPORT.sub(sibling_import, source)
    # Transformers demands every package that any of the files imports outside `try`. The compilers are optional.
    return _OPTIONAL_IMPORT.sub("try:\n    \\g<0>\nexcept ImportError:\n    raise", source)


def write_remote_code(folder: Path) -> None:
    # One staging folder serves all the files. Making one for each would take most of the time of a small save.
    with staged(folder / _MAIN_FILE) as main_file:
        for path in _ROOT.rglob("[!_]*.py"):
            parts = path.relative_to(_ROOT).parts
            file = main_file.with_name("_".join(parts))
            file.write_text(_flattened(path.read_text(encoding="utf-8"), parts), encoding="utf-8")
            if file != main_file:
                file.replace(folder / file.name)
