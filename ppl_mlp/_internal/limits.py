"""Sizes past which work is refused or done otherwise, rather than left to exhaust the memory."""

# All are heuristics, which trade the largest work accepted against the risk to the memory.
FILE_BYTES = 2 * 10**9
"""This limits a table's file, and what it unpacks to."""
CELLS = 2 * 10**8
"""This limits rows times columns, of a table as read or as one-hot encoded: 1.6 GB in float64."""
ENCODED_COLUMNS = 10_000
"""This limits the columns that one-hot encoding may add."""
LINEAR_LEVELS = 500
"""Each level of a `linear` category is a dense column, in the first stage's products too."""
CLASSES = 1000
"""This limits the distinct labels of a target."""
WEIGHTS = 2 * 10**8
"""This limits a network's weights, of which any method holds several copies."""
DRAW_BYTES = 8 * 10**9
"""This limits the float32 draws that a fit holds at once."""
WIDE = 50_000
"""A model with more parameters is wide: one copy of them outgrows the processor's cache."""


def is_wide(dim: int) -> bool:
    return dim > WIDE


def check_draws(draws: int, dim: int, remedy: str) -> None:
    if (needed := 4 * draws * dim) > DRAW_BYTES:
        raise ValueError(
            f"{draws:,} draws of {dim:,} parameters take {needed / 1e9:,.0f} GB, and the limit is "
            f"{DRAW_BYTES / 1e9:g} GB. {remedy}"
        )


def check_weights(count: int) -> None:
    if count > WEIGHTS:
        raise ValueError(
            f"The network has {count:,} weights, and each copy of them takes {4e-9 * count:,.1f} "
            f"GB of memory. The limit is {WEIGHTS:,}; make the `hidden` layers narrower."
        )
