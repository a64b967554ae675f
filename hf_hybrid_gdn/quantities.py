"""Shares, lengths and sizes, as people write them."""

import numbers
import re
from fractions import Fraction

_BYTE_UNITS = {"": 10**9, "g": 10**9, "gb": 10**9, "gib": 2**30, "mb": 10**6, "mib": 2**20, "tb": 10**12}


def parse_share(value: object) -> float | None:
    """0.25, "0.25", "25%" or "1/4" as a number. None if it is none of these."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, str):
        return None
    text = value.replace(" ", "")
    try:
        return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        return None


def parse_lengths(values: object) -> list[int]:
    """One length or several, each as in 4096 or "32K", where K is 1,024. Sorted, and each once."""
    if isinstance(values, str):
        values = [part for part in values.strip("[]").split(",") if part.strip()]
    lengths = set()
    for value in [values] if isinstance(values, int) else values:  # type: ignore[attr-defined]
        text = str(value if isinstance(value, str | float) else int(value)).strip().lower()
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([km]?)", text)
        length = float(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else 0.0
        if length < 1 or not length.is_integer():
            raise ValueError(f"`lengths` are whole numbers of tokens, at least 1, as in 4096 or 32K, not {value!r}.")
        lengths.add(int(length))
    return sorted(lengths)


def parse_bytes(value: float | str) -> int:
    """A card's memory, as in "80GB" or "24GiB". A bare number is in GB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _BYTE_UNITS or not float(match[1]):
        raise ValueError(f"`memory` is a size above 0, as in 80GB or 24GiB, not {value!r}.")
    return round(float(match[1]) * _BYTE_UNITS[match[2]])


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
