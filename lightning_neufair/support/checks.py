"""Argument checks whose errors name the cause and the remedy."""

import difflib
import math
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real

from lightning_neufair.support.errors import InputError, InputTypeError


def listing(values: Iterable[object], most: int = 12) -> str:
    shown = [text if len(text := repr(value)) <= 80 else f"{text[:77]}..." for value in values]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def in_words(parts: Sequence[str]) -> str:
    """Join as a sentence does: a, b and c."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def suggest(wanted: object, known: Collection[object], otherwise: str = "") -> str:
    """Return a sentence with the near matches of `wanted`; failing that, `otherwise` or what there is."""
    by_text = {str(value).casefold(): value for value in known}
    if near := difflib.get_close_matches(str(wanted).casefold(), by_text):
        return f"Did you mean {' or '.join(repr(by_text[text]) for text in near)}?"
    return otherwise or f"Choose from {listing(known)}."


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in list(allowed):
        raise InputError(f"{name}={value!r} is not allowed. Choose from {listing(allowed)}.")


def check_number(name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    kind = "a whole number" if whole else "a number"
    wanted = f"{kind} of at least {low}" if high == math.inf else f"{kind} from {low} to {high}"
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
        raise InputTypeError(f"{name} must be {wanted}, not {value!r}.")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise InputError(f"{name} must be {wanted}, not {value!r}.")
