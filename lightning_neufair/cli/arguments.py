"""Passing names through Hydra's grammar as they were typed."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lightning_neufair.support.errors import InputError

# Options whose values are always text. Hydra would read 2024_01 as 202401, and 1.10 as 1.1.
LISTS = {f"dataset.{name}" for name in ("protected", "groups", "features", "exclude", "categorical", "person")}
TEXTS = {
    f"dataset.{name}" for name in ("path", "target", "positive", "favorable", "split", "weight", "sheet", "separator")
}
LISTS |= {"protected", "groups"}
TEXTS |= {"score", "decision", "selected", "target", "positive", "favorable", "weight"}
TEXTS |= LISTS | {"run", "runs", "data", "input", "output", "sheet", "separator"}
# An item in quotes, or a bare one up to the next bracket or comma. In braces, a colon ends a key.
LIST_ITEM, MERGE_ITEM = (
    re.compile(rf"""\s*("[^"]*"|'[^']*'|[^\s{ends}][^{ends}]*)(:?)""") for ends in (r"\[\],", r"\[\],{}:")
)


def as_typed(arguments: list[str]) -> list[str]:
    is_sweep = bool({"-m", "--multirun"} & set(arguments))
    return [_quoted(argument, is_sweep) for argument in arguments]


def _quoted(argument: str, is_sweep: bool) -> str:
    key, _, value = argument.partition("=")
    if not value or key.startswith("-") or value == "null":
        return argument
    name = key.lstrip("+")
    is_list = value[0] + value[-1] == "[]" and name in LISTS
    if is_list or name in ("dataset.merge", "merge"):
        argument = f"{key}={(LIST_ITEM if is_list else MERGE_ITEM).sub(_item, value)}"
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if name in TEXTS and not (is_list or is_quoted or (is_sweep and _parses(argument) and set(value) & set(",("))):
        return f"{key}={_text(value)}"
    if _parses(argument):
        return argument
    if value[0] in "[{'\"":
        raise InputError(
            f"{argument} could not be read. Inside brackets, put double quotes around each name that has a comma or a "
            'bracket, and single quotes around the whole: \'dataset.exclude=["a, b","c [d]"]\'. A key in braces '
            "cannot be quoted, so leave out its accents, commas and brackets."
        )
    return f"{key}={_text(value)}"


def _item(found: re.Match[str]) -> str:
    item, is_key = found[1].strip(), found[2]
    return found[0] if is_key or item[0] in "'\"" else _text(item)


def _text(value: str) -> str:
    return QuotedString(value.replace("${", "\\${"), Quote.double).with_quotes()


def _parses(argument: str) -> bool:
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return True
