"""Labels that differ only in their letter case, in how Unicode spells them, or in their type."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp._internal.wording import listed

Folding = Literal["none", "accents", "case"]
"""What is ignored when labels are matched. ``"case"`` ignores the spelling of accents too."""

_RARE = 0.1
"""A spelling is taken for a slip if it is this much rarer than the usual one. A heuristic."""


def key_of(label: Any, folding: Folding) -> Any:
    if folding == "none" or not isinstance(label, str):
        return label
    # Not `casefold`, which would also take "Maße" for "Masse".
    return unicodedata.normalize("NFC", label.lower() if folding == "case" else label)


def value_of(label: str) -> float | None:
    """Return the number that a label spells, if any. Fractions are rounded to single precision."""
    try:
        value = float({"true": "1", "false": "0"}.get(label.lower(), label))
    except ValueError:
        return None
    if not abs(value) < 2**53:  # Larger codes would round to one another.
        return None
    return value if value.is_integer() else float(np.float32(value))


def folding_for(labels: pd.Series, weight: Any) -> Folding:
    """Ignore case, unless it is plainly a code: as in genotypes, or one-letter codes a and A."""
    spelled = label_counts(labels, weight)
    keys = pd.Series([key_of(label, "accents") for label in spelled], dtype=object)
    counts = label_counts(keys, [*spelled.values()])
    words = [label for label in counts if isinstance(label, str)]
    mixed = [w for w in words if w.isalnum() and w not in (w.lower(), w.upper(), w.capitalize())]
    clashes = [group for group in _groups(counts, "case") if len(group) > 1]
    common = any(counts[group[1]] > _RARE * counts[group[0]] for group in clashes)
    one_letter = all(len(set(word.lower())) == 1 for word in words)
    is_code = common and (one_letter or 2 * len(mixed) > len(words))
    return "accents" if is_code else "case"


def merges(name: Hashable, labels: pd.Series, folding: Folding, weight: Any) -> dict[Any, Any]:
    """Map each rarer spelling of a label to its commonest, and warn if column `name` has any."""
    groups = _groups(label_counts(labels, weight), folding)
    if merged := {rare: usual for usual, *rest in groups for rare in rest}:
        pairs = listed([f"{rare!r} as {usual!r}" for rare, usual in merged.items()], 5, " and more")
        warn(
            f"Column {name!r} spells some labels in several ways, which were merged: {pairs}. "
            "If they are different things, rename them.",
            DataWarning,
        )
    return merged


def label_counts(labels: pd.Series, weight: Any = None) -> dict[Hashable, float]:
    """Return the total weight of each label's rows. Missing labels are not counted."""
    codes, seen = pd.factorize(labels.astype(object))
    totals = np.bincount(codes + 1, weight, minlength=len(seen) + 1)[1:]
    return dict(zip(seen.tolist(), totals.tolist(), strict=True))


def _groups(counts: dict[Hashable, float], folding: Folding) -> list[list[Hashable]]:
    """Group the spellings of each label, commonest first."""
    groups = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], str(label))):
        groups[key_of(label, folding)].append(label)
    return list(groups.values())
