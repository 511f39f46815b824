"""A launch script's arguments, as the shell hands them over."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from certify.config.tree import Places, Tree
from certify.config.yamltree import scalar
from certify.core.errors import UsageError
from certify.core.wording import shown

# A flag that an editor has given other dashes, or what the shell should have taken.
MANGLED = re.compile(r"[\u2010-\u2015\u2212]|-[A-Za-z][\w-]+$|\\\s*$|\$\{?[A-Za-z_]|\s+--\w")


@dataclass(frozen=True)
class Word:
    text: str
    place: str


class Arguments:
    """The command that starts the job may come first, as in `python3 train.py`."""

    def __init__(self, arguments: Sequence[str]) -> None:
        words = [Word(it.strip("\r\n"), f"argument {n}") for n, it in enumerate(arguments, 1)]
        self.words = [word for word in words if word.text]
        self.program = ""
        if self.words and not re.match(r"--|[+~]|.*=", self.words[0].text):
            self._drop_the_command()
        for word in self.words:
            if MANGLED.match(word.text):
                raise UsageError(
                    f"After --, {word.place} is {shown(word.text)}. Check its dashes, and pass the "
                    "arguments as the shell expands them."
                )

    def _drop_the_command(self) -> None:
        """A launcher's own flags stay."""
        texts = [word.text for word in self.words]
        for index, text in enumerate(texts):
            module = texts[index - 1 : index] == ["-m"]
            if module or (text.endswith(".py") and "=" not in text):
                self.program = text
                del self.words[index - module : index + 1]
                break
        while self.words and re.fullmatch(r"(?!--)[\w./-]+", self.words[0].text):
            del self.words[0]

    def take(self, *names: str) -> str | None:
        """Remove an option that has one value, and return that."""
        for index, word in enumerate(self.words):
            name, equals, value = word.text.partition("=")
            if name in names:
                values = [value] if equals else [it.text for it in self.words[index + 1 :][:1]]
                if not any(values):
                    raise UsageError(f"After --, {name} has no value. Give it one.")
                del self.words[index : index + (1 if equals else 2)]
                return self.take(*names) or values[0]
        return None

    def flags(self, lists: Collection[str] = ()) -> tuple[Tree, Places]:
        """By argparse's names. A bare flag is true, and the last of a name wins."""
        texts: dict[str, list[str]] = {}
        places: Places = {}
        name = None
        for word in self.words:
            if flag := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word.text, re.DOTALL):
                name = flag[1].replace("-", "_")
                texts[name], places[name,] = [flag[2]] * (flag[2] is not None), word.place
            elif name is None or word.text.startswith("--"):
                raise UsageError(
                    f"After --, {word.place} is {shown(word.text)}, which is not a flag. "
                    "Write --name value, with each as a word of its own."
                )
            else:
                texts[name].append(word.text)
        tree: Tree = {}
        for name, each in texts.items():
            values = list(map(_value, each))
            tree[name] = values if len(values) > 1 or name in lists else [*values, True][0]
        return tree, places


def _value(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith("{") else scalar(text)
    except (ValueError, RecursionError):  # Such as a path's template.
        return text
