"""A recipe's `defaults`, merged as NeMo RL merges them."""

import os
from pathlib import Path

from certify.config.tree import Places, Tree, read_file
from certify.core.errors import UsageError
from certify.core.maps import merge
from certify.core.wording import shown

MAX_DEPTH = 16
MAX_FILES = 64  # A file counts each time that it is named.
REPLACE = "_override_"


class Family:
    """A recipe and its ancestors. `files` has the recipe first."""

    def __init__(self, path: Path, tree: Tree, places: Places) -> None:
        self.files = [path]
        self.tree, self.places = self._inherit((path,), tree, places)

    def _inherit(self, line: tuple[Path, ...], tree: Tree, places: Places) -> tuple[Tree, Places]:
        if "defaults" not in tree:
            return tree, places
        names, place = tree["defaults"], places["defaults",]
        own = {key: value for key, value in tree.items() if key != "defaults"}
        merged: Tree = {}
        merged_places: Places = {}
        for name in names if isinstance(names, list) else [names]:
            parent = self._locate(name, line, place)
            inherited, inherited_places = self._inherit((*line, parent), *read_file(parent))
            merged = _overlay(merged, inherited)
            merged_places |= inherited_places
        return _overlay(merged, own), merged_places | places

    def _locate(self, name: object, line: tuple[Path, ...], place: str) -> Path:
        if not isinstance(name, str) or "\0" in name:
            raise UsageError(
                f"{place}: defaults holds {shown(name)}. Use a path, or a list of them."
            )
        path = line[-1].parent / name
        if os.path.realpath(short := os.path.normpath(path)) == os.path.realpath(path):
            path = Path(short)
        if not os.path.isfile(path):
            raise UsageError(
                f"{place}: defaults names {shown(name)}, but there is no file {path}. "
                + _nearby(line[-1], path.name)
            )
        if any(map(path.samefile, line)):
            circle = " -> ".join(map(str, (*line, path)))
            raise UsageError(f"{place}: defaults go round in a circle: {circle}. Remove one.")
        self.files.append(path)
        if len(line) > MAX_DEPTH or len(self.files) > MAX_FILES:
            raise UsageError(
                f"{place}: defaults go past the limit of {MAX_DEPTH} levels or {MAX_FILES} files. "
                "Use fewer."
            )
        return path


def _overlay(base: Tree, child: Tree) -> Tree:
    for name, section in child.items():
        if isinstance(section, dict) and section.get(REPLACE):
            base = base | {name: {key: value for key, value in section.items() if key != REPLACE}}
        else:
            base = base | {name: merge(base.get(name), section)}
    return base


def _nearby(child: Path, name: str) -> str:
    for levels in range(4):
        relative = Path(*[".."] * levels, name)
        if os.path.isfile(found := child.parent / relative) and not found.samefile(child):
            return f"There is {os.path.normpath(found)}: to use it, write `defaults: {relative}`."
    return "Paths start from the folder of the file that names them."
