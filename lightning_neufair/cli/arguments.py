"""Passing names through Hydra's grammar as they were typed."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lightning_neufair.support.errors import InputError

# Options whose values are always text. Hydra would read 2024_01 as 202401, and 1.10 as 1.1.
LISTS = {f"dataset.{name}" for name in ("protected", "groups", "features", "exclude", "categorical", "person")}
TEXTS = {f"dataset.{name}" for name in ("path", "target", "positive", "favorable", "split", "sheet", "separator")}
TEXTS |= LISTS | {"run", "runs", "data", "input", "output", "sheet", "separator"}


def as_typed(arguments: list[str]) -> list[str]:
    is_sweep = bool({"-m", "--multirun"} & set(arguments))
    return [_quoted(argument, is_sweep) for argument in arguments]


def _quoted(argument: str, is_sweep: bool) -> str:
    key, _, value = argument.partition("=")
    if not value or key.startswith("-") or value == "null":
        return argument
    name, inner = key.lstrip("+"), value[1:-1]
    is_list = value[0] + value[-1] == "[]" and name in LISTS
    if is_list and not set(inner) & set("[]'\""):
        return f"{key}=[{','.join(_text(each.strip()) for each in inner.split(',') if each.strip())}]"
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if name in TEXTS and not (is_list or is_quoted or (is_sweep and _parses(argument) and set(value) & set(",("))):
        return f"{key}={_text(value)}"
    if _parses(argument):
        return argument
    if value[0] in "[{'\"":
        raise InputError(
            f"{argument} could not be read. Inside brackets, put double quotes around each name that has an accent, a "
            'comma or a bracket, and single quotes around the whole: \'dataset.groups=[["Zoë","(a, b)"],[c,d]]\'. '
            "A key in braces cannot be quoted, so leave out its accents and brackets."
        )
    return f"{key}={_text(value)}"


def _text(value: str) -> str:
    return QuotedString(value.replace("${", "\\${"), Quote.double).with_quotes()


def _parses(argument: str) -> bool:
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return True
