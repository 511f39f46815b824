"""The files of the commit that is checked out, those of its submodules too."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from certify.report.provenance import git

PROJECT_FILES = ("pyproject.toml", "setup.py")


@dataclass(frozen=True)
class Checkout:
    top: Path
    commit: str
    tracked: frozenset[str]  # From `top`.
    modified: frozenset[str]  # Files and submodules that are not as the commit has them.

    @classmethod
    def around(cls, folder: Path) -> Self | None:
        """None if git cannot describe one."""
        head = git(folder, "rev-parse", "--show-toplevel", "HEAD")
        if head is None:
            return None
        name, _, commit = head.removesuffix("\n").rpartition("\n")
        top = Path(name).resolve()
        tracked = git(top, "ls-files", "-z", "--recurse-submodules")
        status = git(top, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
        if tracked is None or status is None:
            return None
        modified = frozenset(entry[3:] for entry in status.split("\0") if entry)
        return cls(top, commit, frozenset(tracked.split("\0")), modified)

    def holds(self, file: Path) -> bool:
        return os.path.relpath(file, self.top) in self.tracked

    def is_modified(self, file: Path) -> bool:
        inner = file.relative_to(self.top)
        return not self.modified.isdisjoint(map(str, [inner, *inner.parents]))

    def files(self, folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
        endings = tuple(suffixes)
        files = (self.top / name for name in self.tracked if name.endswith(endings))
        return (file for file in files if file.is_relative_to(folder))

    def module(self, root: Path, name: str) -> Path | None:
        """The file that importing `name` would find, with `root` on the path."""
        stem = name.replace(".", "/")
        return next(filter(self.holds, [root / stem / "__init__.py", root / f"{stem}.py"]), None)

    def import_roots(self, names: Collection[str]) -> dict[str, set[Path]]:
        """For each top-level name, the folders from which Python could import it."""
        roots = defaultdict(set)
        for file in self.tracked:
            parts = file.removesuffix(".py").split("/") if file.endswith(".py") else []
            for depth, part in enumerate(parts):
                if part in names:
                    roots[part].add(self.top.joinpath(*parts[:depth]))
        return {
            name: {it for it in found if it == self.top or not self.holds(it / "__init__.py")}
            for name, found in roots.items()
        }

    def is_project(self, root: Path) -> bool:
        """Whether a folder is one in which projects keep their importable code."""
        conventional = root == self.top or root.name == "src"
        return conventional or any(self.holds(root / name) for name in PROJECT_FILES)
