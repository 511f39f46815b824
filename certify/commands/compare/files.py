"""The source files that differ between two runs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from certify.commands.compare.changes import Change
from certify.report.imports import NATIVE_SOURCES
from certify.report.provenance import git
from certify.report.schema import Report

# How `kernel_sources` names a file, and the file's path from its import root.
SOURCES = {
    "built-in/operators.py": "harnesses/operators.py",
    "built-in/": "harnesses/kernels/",
    "replaced/": "",
}


def changed_files(before: Report, after: Report, changes: Sequence[Change]) -> list[str]:
    """Kernels' files come first. The others are those of the commits, in packages that ran."""
    keys = [it.key.partition(".")[2] for it in changes if it.group == "kernels" and it.edits]
    kernels = [
        _from_the_top(after, file) for key in keys for file in _kernel_file(before, after, key)
    ]
    return list(dict.fromkeys([*kernels, *_between_commits(before, after)]))


def _kernel_file(before: Report, after: Report, key: str) -> Iterator[str]:
    if prefix := next((it for it in SOURCES if key.startswith(it)), None):
        yield SOURCES[prefix] + key.removeprefix(prefix)
        return
    # Older reports have one digest for a replaced kernel, that of its module's file.
    for role, side in after.sides.items():
        old, target = before.sides.get(role), after.setting(f"{role}.kernels.{key}")
        if not old or not target or target != before.setting(f"{role}.kernels.{key}"):
            continue
        by_file = all("replaced/" in "".join(it.kernel_sources) for it in (old, side))
        if not by_file and old.kernel_sources.get(key) != side.kernel_sources.get(key):
            yield str(target).partition(":")[0].replace(".", "/") + ".py"


def _from_the_top(report: Report, file: str) -> str:
    """As a pull request spells it, if the file's package lies in the repository."""
    for package in report.provenance.imports or ():
        name, path = package.name.replace(".", "/"), package.path.removeprefix("./")
        if package.in_commit != "absent" and path != package.path:
            if file == f"{name}.py":
                return path
            if file.startswith(f"{name}/") and path.endswith(name):
                return path + file.removeprefix(name)
    return file


def _between_commits(before: Report, after: Report) -> list[str]:
    """Nothing, unless the working directory's repository has both commits."""
    commits = [it.provenance.source.commit for it in (before, after) if it.provenance.source]
    if len(set(commits)) < 2 or not all(re.fullmatch("[0-9a-f]{40,64}", it) for it in commits):
        return []
    ran = [
        f"/{it.name.replace('.', '/')}{end}"
        for it in after.provenance.imports or ()
        if it.in_commit != "absent"
        for end in ("/", ".py")
    ]
    top = git(Path.cwd(), "rev-parse", "--show-toplevel")
    listed = top and git(Path(top.rstrip("\n")), "diff-tree", "-r", "-z", "--name-only", *commits)
    return [
        file
        for file in (listed or "").split("\0")
        if file.endswith((".py", *NATIVE_SOURCES)) and any(it in f"/{file}" for it in ran)
    ]
