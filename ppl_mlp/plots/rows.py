"""What a picture needs to know of the rows that it shows, besides their inputs and targets."""

from typing import Any

from ppl_mlp.data.alignment import warn_if_reordered
from ppl_mlp.data.encoding import Encoding
from ppl_mlp.data.rows import RowValues


def row_values(encoding: Encoding, X: Any, **given: Any) -> RowValues:
    """Read each option as `given`, or else from the column that the fit named, if `X` has it."""
    warn_if_reordered(X, **given)
    inputs, options = encoding.inputs, encoding.rows
    table = inputs.table(X)
    known = {
        option: value
        for option, value in given.items()
        if value is not None or (option in options.named and options.named[option] in table)
    }
    return RowValues.of(options.read(table, known, inputs.parse_options, inputs.used))
