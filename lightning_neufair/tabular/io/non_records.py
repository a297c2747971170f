"""Finding the rows of a table that are not records: totals, footers, repeated headers and a row of units."""

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import counted
from lightning_neufair.tabular.features.text import MISSING, name_key, value_key

TOTAL = r"\s*(?:(?:grand |sub-?)?totals?|gesamt|summe|totale|totaal)\s*:?\s*"
SUMMARY = r"\s*(?:sum|average|mean|.+ total)\s*:?\s*"  # These may also be ordinary values.
LABEL_COLUMNS = 3  # The first columns, in which a total is named.
LAST_ROWS = 3
FEWEST_ROWS = 5  # That can show which columns a record fills.
LEAST_SUM = 100  # A smaller number can equal its column's sum by chance.


def find_non_records(frame: pd.DataFrame) -> dict[int, str]:
    """By position, why a row is not a record."""
    filled = frame.notna().to_numpy()
    found = dict.fromkeys(np.flatnonzero(filled.sum(axis=1) <= (frame.shape[1] > 3)).tolist(), "a note")
    found |= dict.fromkeys(_without_values(frame), "no values")
    if _is_units(frame):
        found[0] = "units"
    for name, column in list(frame.items())[:LABEL_COLUMNS]:
        if column.dtype.kind == "O":
            text = column.astype("str")
            found |= dict.fromkeys(_named_totals(text, filled, list(found)), "a total")
            for row in np.flatnonzero(text.str.strip().str.lower() == str(name).lower()).tolist():
                if 2 * sum(name_key(cell) == name_key(each) for each, cell in frame.iloc[row].items()) > frame.shape[1]:
                    found[row] = "the header again"
    for row in range(max(len(frame) - LAST_ROWS, 3), len(frame)):
        if row not in found and not filled[row].all() and _sums_a_column(frame, row):
            found[row] = "a total"
    return dict(sorted(found.items()))


def _without_values(frame: pd.DataFrame) -> list[int]:
    """The rows whose every cell is empty or marked as missing, such as a line of dashes."""
    rows = np.arange(len(frame))
    for _, column in frame.items():
        cells = column.iloc[rows]
        rows = rows[(cells.isna() | cells.astype("str").str.strip().str.lower().isin(MISSING)).to_numpy()]
    return rows.tolist()


def _named_totals(text: pd.Series, filled: np.ndarray, known: list[int]) -> list[int]:
    """A word alone is no proof: the rows that have it must lack what records have, or it must end the table."""
    suspects = ~filled.all(axis=1) | (np.arange(len(text)) >= len(text) - LAST_ROWS)
    if not text[suspects].str.fullmatch(f"(?:{TOTAL}|{SUMMARY})", case=False).any():
        return []
    is_total, is_summary = (text.str.fullmatch(each, case=False).to_numpy() for each in (TOTAL, SUMMARY))
    named = np.flatnonzero(is_total | is_summary)
    others = np.delete(filled, [*named, *known], axis=0)
    usual = others.sum(axis=0) >= max(0.99 * len(others), 1)
    lacking = (
        pd.Series(~filled[named][:, usual].all(axis=1)).groupby(text.to_numpy()[named]).transform("all").to_numpy()
    )
    is_last = is_total[named] & (named >= len(text) - LAST_ROWS) & (is_total.sum() == 1) & (len(others) > 1)
    return named[(lacking & (is_total[named] | (len(others) >= FEWEST_ROWS))) | is_last].tolist()


def describe(non_records: dict[int, str], place: str) -> str:
    """A sentence's middle, such as: 2 rows that are not records, on line 5 (a total) and line 6 (a note)."""
    shown = ", ".join(f"{place} {line} ({why})" for line, why in list(non_records.items())[:10])
    verb = "is not a record" if len(non_records) == 1 else "are not records"
    return f"{counted(len(non_records), 'row')} that {verb}: {shown}{', ...' * (len(non_records) > 10)}"


def _is_units(frame: pd.DataFrame) -> bool:
    """Whether the first row has no digit, and has words of its own over most of the columns of numbers."""
    if len(frame) < 3:
        return False
    digits = frame[:6].astype("str").apply(lambda column: column.str.contains(r"\d")).to_numpy(dtype=bool)
    numeric = np.flatnonzero(digits[1:].all(axis=0))
    if digits[0].any() or (len(numeric) < frame.shape[1] and all(map(value_key, frame.iloc[0]))):
        return False
    cells = (frame.iloc[:, place] for place in numeric)
    return sum(bool(value_key(each.iloc[0])) and (each == each.iloc[0]).sum() == 1 for each in cells) >= max(
        2, len(numeric) / 2
    )


def _sums_a_column(frame: pd.DataFrame, row: int) -> bool:
    for _, column in frame.items():
        last = pd.to_numeric(column.iloc[row - 2 : row + 1].astype("str"), errors="coerce").to_numpy()
        if last[-1] >= LEAST_SUM and last[-1] > last[0] + last[1]:  # Only then is the whole column worth reading.
            above = pd.to_numeric(column.iloc[:row][-100_000:].astype("str"), errors="coerce")
            if (above != 0).sum() > 2 and above.nunique() > 2 and np.isclose(above.sum(), last[-1], rtol=1e-6):
                return True
    return False
