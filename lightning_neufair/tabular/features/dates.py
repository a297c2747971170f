"""Dates in any one format, as days since 1970."""

import datetime
import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.features.numbers import MOSTLY, sample_of

ISO = "ISO8601"
SHORT_YEARS = [first + mark + second + mark + "%y" for mark in "/.-" for first, second in (("%d", "%m"), ("%m", "%d"))]
SHORT_YEARS += [*(f"{each} %H:%M" for each in SHORT_YEARS), "%y-%m-%d", "%d-%b-%y", "%b-%y"]  # pandas guesses none.
LAST_SHORT_YEAR = 2040  # So 45 is 1945.


def _is_native(column: pd.Series) -> bool:
    first = column.dropna().iloc[:1].tolist() if column.dtype == object else []
    return column.dtype.kind == "M" or any(isinstance(value, datetime.date) for value in first)


def read_days(column: pd.Series, value_format: str) -> np.ndarray:
    """The column as days, with NaN for what is missing or not a date."""
    codes, distinct = pd.factorize(column)
    distinct = distinct if column.dtype.kind == "M" else distinct.astype("str").str.strip()
    moments = pd.to_datetime(distinct, format=value_format, errors="coerce", utc=True)
    if "%y" in value_format:
        moments = moments.where(moments.year <= LAST_SHORT_YEAR, moments - pd.DateOffset(years=100))
    days = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return np.append(days.to_numpy(dtype=float), np.nan)[codes]


def find_format(column: pd.Series, day_first: bool | None, usual: str | None = None) -> str | None:
    """Return the format that reads most of the sample, or None. `usual` settles a tie between day and month."""
    if _is_native(column):
        return ISO
    sample = sample_of(column)
    dated = [text for text in sample if re.search(r"\d[-/. ]+\w|[A-Za-z]{3}\W+\d", text)]
    if len(dated) < MOSTLY * len(sample) or not dated:
        return None
    if np.isfinite(read_days(pd.Series(sample), ISO)).all():
        return ISO
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(text, dayfirst=first) for text in dated[:20] for first in (False, True)]
    guesses = [guess for guess in guesses if guess and "%Y" in guess and not re.match(r"%Y.%d", guess)]
    readings = {each: read_days(pd.Series(sample), each) for each in dict.fromkeys([ISO, *guesses, *SHORT_YEARS])}
    most = max(np.isfinite(days).sum() for days in readings.values())
    best = [value_format for value_format, days in readings.items() if np.isfinite(days).sum() == most]
    if most < MOSTLY * len(sample):
        return None
    differing = np.abs(readings[best[0]] - np.array([readings[value_format] for value_format in best])).max(axis=0) > 0
    if not differing.any():
        return best[0]
    if day_first is None and usual not in best:
        raise InputError(
            f"In column {column.name!r}, {sample[differing.argmax()]!r} could be day first or month first. "
            "Say which with the day_first option: true or false."
        )
    if day_first is None:
        return usual
    return next((each for each in best if each.startswith("%d") == day_first), best[0])
