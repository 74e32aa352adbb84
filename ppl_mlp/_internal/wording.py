"""Lists in messages."""

from collections.abc import Sequence


def listed(items: Sequence[object], most: int, more: str = " and {} more") -> str:
    """Join the first `most` items. If any are left, add `more`, formatted with their number."""
    shown = ", ".join(map(str, items[:most]))
    return shown + more.format(len(items) - most) if len(items) > most else shown
