"""Checks plain data against the schema, and words what is wrong with it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from certify.config.yamltree import scalar
from certify.core.errors import UsageError
from certify.core.maps import Key
from certify.core.schema import Config, ConfigSection
from certify.core.wording import shown, suggestion

_CONTEXT_PARALLELISM = {"context_parallel", "context_parallel_size", "context_parallelism"}
_NOT_KEYS = "[key]", "str"  # In a location, pydantic names a map's key, or a union's member.
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a map, such as {name: value}",
    "float_type": "a number, such as 0.5",
    "int_type": "a whole number",
    "string_too_short": "text that is not empty",
    "string_type": "text (put it in quotes)",
    "too_short": "at least one entry, or null",
}


def validate(tree: dict[str, Any], places: Mapping[Key, str]) -> Config:
    """Build the config. `places` says where each key was written."""
    try:
        return Config.model_validate(_without_empty_sections(tree, Config))
    except ValidationError as error:
        problem = error.errors()[0]
    key = tuple(str(part) for part in problem["loc"] if part not in _NOT_KEYS)
    written = key
    while written not in places:
        written = written[:-1]
    raise UsageError(f"{places[written]}: {_describe(problem, key)}")


def _subsections(section: type[ConfigSection]) -> dict[str, type[ConfigSection]]:
    return {
        name: kind
        for name, field in section.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, ConfigSection)
    }


def _section_at(key: Key) -> type[ConfigSection]:
    section: type[ConfigSection] = Config
    for name in key:
        section = _subsections(section)[name]
    return section


def _all_keys(section: type[ConfigSection]) -> Iterator[Key]:
    yield from ((name,) for name in section.model_fields)
    for name, subsection in _subsections(section).items():
        yield from ((name, *key) for key in _all_keys(subsection))


def _without_empty_sections(tree: dict[str, Any], section: type[ConfigSection]) -> dict[str, Any]:
    subsections = _subsections(section)
    maps = {n for n, field in section.model_fields.items() if get_origin(field.annotation) is dict}
    kept = {}
    for name, value in tree.items():
        if name in subsections and isinstance(value, dict):
            kept[name] = _without_empty_sections(value, subsections[name])
        elif name == "options" and isinstance(value, dict) and value.get("env", {}) is None:
            kept[name] = value | {"env": {}}
        elif value is not None or name not in {*subsections, *maps}:
            kept[name] = value
    return kept


def _describe(problem: ErrorDetails, key: Key) -> str:
    dotted, found = ".".join(key), problem["input"]
    if problem["type"] == "extra_forbidden":
        return _unknown_key(key)
    if problem["type"] == "model_type":
        names = list(_section_at(key).model_fields)
        return (
            f"{dotted}={shown(found)}, but {dotted} is a section. "
            f"Set one of its keys, such as {dotted}.{names[0]}: {', '.join(names)}."
        )
    if problem["type"] == "literal_error":
        valid = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        what = (
            f"unknown key {shown(dotted)}"
            if problem["loc"][-1] == "[key]"
            else f"{dotted}={shown(found)} is not valid"
        )
        return f"{what}.{suggestion(str(found), valid)} Use one of: {', '.join(valid)}."
    if found is None:
        return f"{dotted} is empty. Give it a value, or leave the key out."
    if isinstance(found, str) and scalar(found) not in (found, None):
        return f"{dotted}={shown(found)} is text. Remove the quotes."
    expected = _EXPECTED.get(problem["type"]) or problem["msg"].replace(
        "Input should be", "a value that is"
    )
    return f"{dotted}={shown(found)} is not valid. Use {expected}."


def _unknown_key(key: Key) -> str:
    dotted, name = ".".join(key), key[-1]
    if name.lower() in _CONTEXT_PARALLELISM:
        return f"unknown key {shown(dotted)}. Context parallelism is training.layout.cp."
    valid = list(_section_at(key[:-1]).model_fields)
    elsewhere = [".".join(other) for other in _all_keys(Config) if other[-1] == name]
    if elsewhere:
        hint = f" Did you mean {' or '.join(elsewhere)}?"
    elif "." in name:
        hint = " In a file, nest keys instead of joining them with dots."
    else:
        hint = suggestion(name, valid)
    return f"unknown key {shown(dotted)}.{hint} The keys here are: {', '.join(valid)}."
