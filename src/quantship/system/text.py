"""Numbers and lists, worded for people."""

import difflib
import re
from collections.abc import Iterable


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}" if unit == "GiB" else f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration_text(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def value_text(value: object) -> str:
    """Format a metric or an option."""
    if isinstance(value, dict):
        return ", ".join(f"{name}: {value_text(inner)}" for name, inner in value.items()) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(value_text, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def listed(items: Iterable[object], most: int = 4) -> str:
    """Join the first few items, and say how many more there are."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Word a remedy that names the choice that was probably meant, or else all of them."""
    known = list(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {listed(known, most=20)}." if known else ""


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts layers.2 before layers.10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
