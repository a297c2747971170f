"""Finding the rows of a table that are not records: totals, footers, repeated headers and a row of units."""

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import counted
from lightning_neufair.tabular.features.text import name_key, value_key

TOTAL = r"(?i)\s*(?:(?:grand |sub-?)?totals?|sum|average|mean|gesamt|summe|totale?|totaal|.+ total)\s*:?\s*"
LABEL_COLUMNS = 3  # The first columns, in which a total is named.
RARE_SHARE = 0.02  # A word that more rows than this have is a value.
LAST_ROWS = 3


def find_non_records(frame: pd.DataFrame) -> dict[int, str]:
    """By position, why a row is not a record."""
    filled = np.sum([column.notna().to_numpy() for _, column in frame.items()], axis=0)
    found = dict.fromkeys(np.flatnonzero(filled <= (frame.shape[1] > 3)).tolist(), "a note")
    if _is_units(frame):
        found[0] = "units"
    for name, column in list(frame.items())[:LABEL_COLUMNS]:
        if column.dtype.kind != "O":
            continue
        text = column.astype("str")
        named = text.str.fullmatch(TOTAL).to_numpy()
        is_value = named.sum() > max(1, RARE_SHARE * len(frame))
        found |= dict.fromkeys(
            np.flatnonzero(named & ((filled < np.median(filled)) | (not is_value))).tolist(), "a total"
        )
        for row in np.flatnonzero(text.str.strip().str.lower() == str(name).lower()).tolist():
            if 2 * sum(name_key(cell) == name_key(each) for each, cell in frame.iloc[row].items()) > frame.shape[1]:
                found[row] = "the header again"
    for row in range(max(len(frame) - LAST_ROWS, 3), len(frame)):
        if row not in found and filled[row] < filled[:row].max() and _sums_a_column(frame, row):
            found[row] = "a total"
    return dict(sorted(found.items()))


def describe(non_records: dict[int, str], place: str) -> str:
    """A sentence's middle, such as: 2 rows that are not records, on line 5 (a total) and line 6 (a note)."""
    shown = ", ".join(f"{place} {line} ({why})" for line, why in list(non_records.items())[:10])
    verb = "is not a record" if len(non_records) == 1 else "are not records"
    return f"{counted(len(non_records), 'row')} that {verb}: {shown}{', ...' * (len(non_records) > 10)}"


def _is_units(frame: pd.DataFrame) -> bool:
    """Whether the first row has words in two or more, and most, of the columns whose next rows have numbers."""
    digits = frame[:6].astype("str").apply(lambda column: column.str.contains(r"\d")).to_numpy(dtype=bool)
    numeric = digits[1:].all(axis=0)
    words = sum(
        not has and bool(value_key(cell)) for has, cell in zip(digits[0, numeric], frame.iloc[0][numeric], strict=True)
    )
    return len(frame) > 2 and words >= max(2, numeric.sum() / 2)


def _sums_a_column(frame: pd.DataFrame, row: int) -> bool:
    for _, column in frame.items():
        last = pd.to_numeric(column.iloc[row - 2 : row + 1].astype("str"), errors="coerce").to_numpy()
        if last[-1] > last[0] + last[1] > 0:  # Only then is the whole column worth reading.
            above = pd.to_numeric(column.iloc[:row][-100_000:].astype("str"), errors="coerce")
            if (above != 0).sum() > 2 and above.nunique() > 2 and np.isclose(above.sum(), last[-1], rtol=1e-6):
                return True
    return False
