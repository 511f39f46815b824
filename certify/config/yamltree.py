"""YAML as plain data, with the line of every key."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from certify.core.errors import UsageError
from certify.core.wording import shown

Key = tuple[str, ...]

MAX_DEPTH = 32
MAX_VALUES = 100_000  # With aliases expanded.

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


class _Composer(yaml.BaseLoader):
    """Builds nodes only, so no tag can construct an object."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            problem = f"nesting is deeper than the limit of {MAX_DEPTH}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class YamlReader:
    """Reads one document. `place` words a line number, and `verbatim` keys stay text."""

    def __init__(self, place: Callable[[int], str], verbatim: Callable[[Key], bool]) -> None:
        self.place = place
        self.verbatim = verbatim
        self.places: dict[Key, str] = {}
        self._values = 0
        self._merging: list[yaml.Node] = []

    def read(self, text: str, key: Key = ()) -> Any:
        """The document's value, taken to lie under `key`."""
        if space := re.search(r"(?m)^ *(?:[\w.-]+:)?\xa0", text):
            place = self.place(text.count("\n", 0, space.end()) + 1)
            raise UsageError(f"{place}: found a no-break space (U+00A0). Use a plain space.")
        try:
            node = yaml.compose(text, _Composer)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            place = self.place(text.count("\n", 0, error.position) + 1)
            raise UsageError(
                f"{place}: YAML allows no control character U+{error.character:04X}. Remove it."
            ) from None
        return None if node is None else self._value(node, key)

    def _value(self, node: yaml.Node, key: Key) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(key) > MAX_DEPTH:
            raise self._error(
                node,
                f"the YAML expands past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels. "
                "Look for an alias that repeats or contains itself.",
            )
        if node.tag not in {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}:
            raise self._error(node, f"the tag {shown(node.tag)} is not supported. Remove it.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*key, str(i))) for i, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style or self.verbatim(key) else scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name, str):
                raise self._error(name_node, "a key is a list or a map. Write `name: value`.")
            if name in lines:
                raise self._error(
                    name_node,
                    f"duplicate key {shown('.'.join((*key, name)))}, first set on line "
                    f"{lines[name]}. Keep one of the two.",
                )
            lines[name] = name_node.start_mark.line + 1
            if name == "<<":
                inherited = self._merged(value_node, key)
            else:
                self.places[(*key, name)] = self.place(lines[name])
                own[name] = self._value(value_node, (*key, name))
        return inherited | own

    def _merged(self, node: yaml.Node, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for parent in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(parent, yaml.MappingNode) or parent in self._merging:
                raise self._error(parent, "`<<` needs another map. Write `<<: *anchor`.")
            if len(self._merging) > MAX_DEPTH:
                raise self._error(parent, f"`<<` chains over {MAX_DEPTH} maps. Use fewer.")
            self._merging.append(parent)
            merged = self._value(parent, key) | merged
            self._merging.pop()
        return merged

    def _error(self, node: yaml.Node, message: str) -> UsageError:
        return UsageError(f"{self.place(node.start_mark.line + 1)}: {message}")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> UsageError:
        problem = str(error.problem)
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if error.context and error.context_mark and error.context_mark.line + 1 != line:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        fix = "Check the indentation, quotes and brackets."
        if "'\\t'" in problem:
            problem, fix = "found a tab", "Use spaces."
        elif "another document" in problem:
            problem, fix = "found a second document", "Remove the `---` line."
        return UsageError(f"{self.place(line)}: invalid YAML: {problem}. {fix}")
