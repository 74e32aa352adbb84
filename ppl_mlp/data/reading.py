"""Reading a user's table from a file."""

import warnings
from pathlib import Path

import pandas as pd


def read_table(path: str | Path) -> pd.DataFrame:
    """A comma-separated UTF-8 file whose first line names the columns."""
    try:
        # Only an empty cell is missing: "NA" and "None" may be class labels.
        # pandas merely warns when rows are longer than the header, and drops their ends.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            return pd.read_csv(
                Path(path), keep_default_na=False, na_values=[""], index_col=False, low_memory=False
            )
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, pd.errors.ParserWarning) as error:
        raise ValueError(
            f"Cannot read {path} as comma-separated UTF-8 text with a header: {str(error).strip()}"
        ) from error
