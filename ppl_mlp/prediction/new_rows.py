"""A user's new rows, checked against the training rows and encoded for a fit."""

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.encoding import Encoding
from ppl_mlp.data.extent import Extent


def encode_rows(
    encoding: Encoding, extent: Extent | None, table: pd.DataFrame, **given: object
) -> Batch:
    """Encode `table` and its row options. One `given` as None is read from its named column."""
    inputs = encoding.inputs
    values, unseen = inputs.unscaled(table), inputs.unseen(table)
    if len(values) == 0:
        raise ValueError("X has no rows; give at least one row to predict.")
    extras = encoding.rows.read(table, given, inputs.parse_options, inputs.used)
    batch = Batch(torch.from_numpy(inputs.scaled(values)), **encoding.per_row(extras))
    if unseen.any() and inputs.categories:
        batch = batch._replace(unseen=torch.from_numpy(unseen))
    if extent is None:
        return batch
    if (far := extent.far(values)).any():
        row, column = np.argwhere(far)[0]
        warn(
            f"{far.any(1).sum():,} of the {len(far):,} rows to predict lie far beyond the training "
            f"rows. In row {table.index[row]}, column {inputs.names[column]!r} is "
            f"{values[row, column]:g}, where training ran from {extent.low[column]:g} to "
            f"{extent.high[column]:g}. Such predictions rest on the prior, not the data; "
            "`prediction.outside` marks them.",
            DataWarning,
        )
    return batch._replace(outside=torch.from_numpy(extent.outside(values) | unseen.any(1)))
