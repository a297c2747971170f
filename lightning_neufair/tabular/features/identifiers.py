"""Columns that name a row or a person. A model would memorise them, and a stored encoding would leak them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lightning_neufair.tabular.features.numbers import MOSTLY, NumberReader, sample_of
from lightning_neufair.tabular.features.text import MISSING_INPUT, value_key

HOLDERS = "customer|client|account|member|patient|user|applicant|borrower|employee|person"
IDENTIFIER_NAME = re.compile(
    rf"(?i:(^|[\s_.-])(id|uuid|key|ssn|iban|e-?mail)$|^(({HOLDERS})[\s_.-]?(no|nr|num|number|code|ref|name)?)\.?$)|[a-z](Id|ID)$"
)
PHONE_NAME = re.compile(r"(?i)phone|mobile|^tel")
NUMBER_NAME = re.compile(r"(?i)(number|[\s_.-](no|nr|num))\.?$")
CONTACT = re.compile(r"[^@\s]+@[^@\s]+\.\w+|\+\d[\d ()./-]{7,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}")
FEWEST_VALUES = 20  # With no more different values, a column is a category.
MOST_CATEGORIES = 100  # Inputs for one column. Rarer values set none.
COMMON_SHARE, COMMON_ROWS = 0.01, 50  # A value that more rows than both have is a placeholder, not a person.


def is_identifier(name: str, numbers: NumberReader) -> bool:
    """Whether the column's values name people or rows, however often they repeat. Dates are not passed here."""
    column = numbers.table[name]
    sample = sample_of(column)
    distinct = set(sample)
    if len(distinct) <= FEWEST_VALUES:
        return False
    if sum(bool(CONTACT.fullmatch(each)) for each in distinct) >= MOSTLY * len(distinct):
        return True
    if not numbers.is_numeric(name):
        sizes = column.astype("str").value_counts()
        # Even its commonest values would say nothing of most rows.
        scattered = sizes.iloc[:MOST_CATEGORIES].sum() < sizes.sum() / 2
        return bool(IDENTIFIER_NAME.search(name) or numbers.looks_unique(name) or scattered)
    whole = [each.removesuffix(".0") for each in distinct]
    if not all(each.isdecimal() for each in whole):
        return False
    numbered = NUMBER_NAME.search(name) and len(distinct) > 0.95 * len(sample)
    # An amount has values of several lengths, or round ones. Ten digits from 1 are more likely seconds since 1970.
    coded = (
        len(set(map(len, whole))) == 1
        and len(whole[0]) >= (7 if PHONE_NAME.search(name) else 9)
        and len({each[-1] for each in whole}) > 5
    )
    coded = coded and not all(len(each) in (10, 13) and each[0] == "1" for each in whole)
    return bool(IDENTIFIER_NAME.search(name) or numbered or coded or _is_serial(column, whole))


def _is_serial(column: pd.Series, sample: Sequence[str]) -> bool:
    numbers = list(map(int, sample))
    return len(sample) >= 50 and max(numbers) - min(numbers) < 1.25 * len(column) and column.dropna().is_unique


def first_rows(column: pd.Series, skip_common: bool) -> np.ndarray:
    """For each row, the first row with the same value. A row without a value stands alone."""
    codes, values = pd.factorize(column.astype("str").str.strip().str.lower())
    sizes = np.bincount(codes[codes >= 0], minlength=len(values))
    alone = (sizes > max(COMMON_SHARE * len(column), COMMON_ROWS)) & skip_common
    for code in np.flatnonzero((sizes > 1) & (values.str.len() < 8)):
        alone[code] |= not value_key(values[code], MISSING_INPUT)
    codes = np.where(np.append(alone, True)[codes], len(values) + np.arange(len(codes)), codes)
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return first[inverse]


def names_people(column: pd.Series, firsts: np.ndarray, groups: np.ndarray) -> bool:
    """Whether an identifier repeats, and its rows stay in one group far more often than a branch's would."""
    if np.mean([each.isalpha() for each in sample_of(column)]) > 0.5:
        return False  # First names go with the sexes, but many people share one.
    repeats = firsts != np.arange(len(firsts))
    by_chance = 1 - ((np.bincount(groups + 1) / len(groups)) ** 2).sum()
    return bool(repeats.any() and (groups != groups[firsts])[repeats].mean() <= 0.25 * by_chance)


def linked(firsts: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the first row that any chain of these links joins it to."""
    from scipy.sparse import coo_array, csgraph  # Scoring does not wait for this import.

    size = len(firsts[0])
    edges = np.tile(np.arange(size), len(firsts)), np.concatenate(firsts)
    graph = coo_array((np.ones(len(edges[0]), dtype=bool), edges), shape=(size, size))
    _, first, inverse = np.unique(csgraph.connected_components(graph, directed=False)[1], True, True)
    return first[inverse]
