"""YAML as plain data, with the line of every key."""

import re
from collections.abc import Callable
from itertools import count
from typing import Any

import yaml

from certify.core.errors import UsageError
from certify.core.maps import Key
from certify.core.wording import shown

Places = dict[Key, str]

MAX_DEPTH = 32
MAX_VALUES = 100_000  # With aliases expanded.
_TOO_LARGE = (
    f"the YAML is past the limit of {MAX_DEPTH} levels or the limit of {MAX_VALUES:,} values. "
    "Look for an alias that repeats or contains itself."
)
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}

# YAML 1.2's numbers. PyYAML's own rules read 1e-8 as text, 010 as 8 and 16:8 as 968.
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}(?<!_)")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}


def scalar(text: str) -> Any:
    """The value that unquoted text stands for."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def read_yaml(
    text: str, place: Callable[[int], str], verbatim: Callable[[Key], bool], under: Key = ()
) -> tuple[Any, Places]:
    """One document's value. `place` words a line number, and `verbatim` keys stay text."""
    places: Places = {}
    values = count(1)

    def refusal(node: yaml.Node, message: str) -> UsageError:
        return UsageError(f"{place(node.start_mark.line + 1)}: {message}")

    def value(node: yaml.Node, key: Key, merging: tuple[yaml.Node, ...]) -> Any:
        if next(values) > MAX_VALUES or max(len(key), len(merging) - 1) > MAX_DEPTH:
            raise refusal(node, _TOO_LARGE)
        if node.tag not in _TAGS:
            raise refusal(node, f"the tag {shown(node.tag)} is not supported. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style or verbatim(key) else scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [value(item, (*key, str(i)), merging) for i, item in enumerate(node.value)]
        own, inherited, lines = dict[str, Any](), dict[str, Any](), dict[str, int]()
        for label, item in node.value:
            if not isinstance(name := label.value, str):
                raise refusal(label, "a key is a list or a map. Write `name: value`.")
            if name in lines and not (name in own and own[name] == value(item, key, merging)):
                where = f"{shown('.'.join((*key, name)))}, first set on line {lines[name]}"
                raise refusal(label, f"duplicate key {where}. Keep one of the two.")
            lines[name] = label.start_mark.line + 1
            if name != "<<":
                places[*key, name] = place(lines[name])
                own[name] = value(item, (*key, name), merging)
                continue
            for parent in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                if not isinstance(parent, yaml.MappingNode) or parent in merging:
                    raise refusal(parent, "`<<` needs another map. Write `<<: *anchor`.")
                inherited = value(parent, key, (*merging, parent)) | inherited
        return inherited | own

    root = _compose(text, place)
    return None if root is None else value(root, under, ()), places


def _compose(text: str, place: Callable[[int], str]) -> yaml.Node | None:
    """Nodes only, so no tag can construct an object."""
    if space := re.search(r"(?m)^ *(?:[\w.-]+:)?\xa0", text):
        line = text.count("\n", 0, space.end()) + 1
        raise UsageError(f"{place(line)}: found a no-break space (U+00A0). Use a plain space.")
    try:
        loader = yaml.BaseLoader(text)
        return loader.get_single_node()
    except RecursionError:
        line, problem = loader.line + 1, _TOO_LARGE
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"YAML allows no control character U+{error.character:04X}. Remove it."
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause, fix = str(error.problem), "Check the indentation, quotes and brackets."
        if "'\\t'" in cause:
            cause, fix = "found a tab", "Use spaces."
        elif "another document" in cause:
            cause, fix = "found a second document", "Remove the `---` line."
        elif error.context and error.context_mark and error.context_mark.line + 1 != line:
            cause += f" ({error.context} from line {error.context_mark.line + 1})"
        problem = f"invalid YAML: {cause}. {fix}"
    raise UsageError(f"{place(line)}: {problem}")
