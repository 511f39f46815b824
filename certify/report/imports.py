"""Where a process's code was imported from, and whether the commit holds that very code."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path

from certify.core.wording import printable
from certify.report.checkout import Checkout
from certify.report.schema import Import

Modules = dict[str, Path]  # Each one's file, by its dotted name.

# Kernels compile these as they run, so no import shows them.
NATIVE_SOURCES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
# Builds write over the commit's own file of this name.
REWRITTEN = "_version.py"
# A package with fewer modules can share their names with unrelated files by chance.
DISTINCTIVE = 3


def loaded_modules() -> Modules:
    found = {}
    for module in list(sys.modules.values()):
        # A lazy module would import more to answer an ordinary `getattr`.
        spec = inspect.getattr_static(module, "__spec__", None)
        located = isinstance(spec, ModuleSpec) and spec.has_location
        if located and _top(spec.name) not in sys.stdlib_module_names:
            found[spec.name] = Path(spec.origin)
    return found


def trace_imports(
    modules: Modules, checkout: Checkout | None, always: Collection[str], named: Collection[str]
) -> dict[str, Import]:
    """Describe the packages in `always`, those of the `named` modules, and all of the commit's."""
    packages = _packages(modules)
    roots = checkout.import_roots(set(map(_top, packages))) if checkout else {}
    beside_named = {root for name in named for root in roots.get(_top(name), ())}
    found = {}
    for name, members in packages.items():
        asked = members.keys() & named
        copies = []
        if checkout is not None:
            copies = _in_place(members, checkout) or _likeliest(
                members, asked, checkout, roots.get(_top(name), ()), beside_named
            )
        if copies or asked or _top(name) in always:
            found[name] = _describe(name, members, asked, checkout, copies)
    return found


def merge_imports(seen: Iterable[tuple[str, Import]]) -> list[Import]:
    """One entry for each copy of a package, from what each side's processes imported."""
    merged: dict[object, Import] = {}
    for side, new in seen:
        key = new.name, new.path, new.compared_with, new.in_commit
        old = merged.get(key, new)
        merged[key] = new.model_copy(
            update={
                "imported_by": sorted({*old.imported_by, side}),
                "differing": sorted({*old.differing, *new.differing}),
                "not_compared": sorted({*old.not_compared, *new.not_compared}),
            }
        )
    return sorted(merged.values(), key=lambda it: (it.name, it.path))


def _top(name: str) -> str:
    return name.partition(".")[0]


def _packages(modules: Modules) -> dict[str, Modules]:
    """Each part of a namespace, such as megatron.core, is a package of its own."""
    packages: dict[str, Modules] = defaultdict(dict)
    for name, file in modules.items():
        parts = name.split(".")
        prefixes = (".".join(parts[: end + 1]) for end in range(len(parts)))
        packages[next(it for it in prefixes if it in modules)][name] = file
    return packages


def _in_place(members: Modules, checkout: Checkout) -> list[Modules]:
    """The commit's own files, if those are what was imported."""
    if not checkout.holds(members[min(members)].resolve()):
        return []
    files = {name: file.resolve() for name, file in members.items()}
    return [{name: file for name, file in files.items() if checkout.holds(file)}]


def _likeliest(
    members: Modules,
    asked: set[str],
    checkout: Checkout,
    roots: Iterable[Path],
    beside_named: set[Path],
) -> list[Modules]:
    """The commit's copy of a package that was imported from elsewhere. Several, if they tie."""
    ranked = defaultdict(list)
    for root in roots:
        copy = {name: file for name in members if (file := checkout.module(root, name))}
        no_chance = len(copy) >= DISTINCTIVE or root in beside_named or checkout.is_project(root)
        if copy.keys() & asked or (no_chance and 2 * len(copy) >= len(members)):
            ranked[len(copy), checkout.is_project(root)].append(copy)
    return ranked[max(ranked)] if ranked else []


def _describe(
    name: str, members: Modules, asked: set[str], checkout: Checkout | None, copies: list[Modules]
) -> Import:
    file = members[name].resolve()
    differing: set[str] = set()
    unknown: set[str] = set()
    for copy in copies:
        assert checkout is not None
        # A build may have made what the commit lacks, but hardly a source that the config names.
        installed = copy.get(name) != file
        for module in members.keys() - copy.keys():
            deleted = installed and module in asked and members[module].suffix == ".py"
            (differing if deleted else unknown).add(module)
        for label, ran, held in _pairs(name, members, copy, checkout):
            try:
                if checkout.is_modified(held) or _lines(ran) != _lines(held):
                    differing.add(label)
            except OSError:
                unknown.add(label)
    return Import(
        name=printable(name),
        path=_spell(file.parent if file.stem == "__init__" else file, checkout),
        compared_with=checkout.commit if checkout else None,
        in_commit="differs" if differing else "same" if copies else "absent",
        differing=sorted(map(printable, differing)),
        not_compared=sorted(map(printable, unknown)),
    )


def _pairs(
    name: str, members: Modules, copy: Mapping[str, Path], checkout: Checkout
) -> Iterator[tuple[str, Path, Path]]:
    """Each file that ran, with its name and the commit's file."""
    for module, held in copy.items():
        if held.name != REWRITTEN:
            yield module, members[module], held
    if name in copy:
        ours, theirs = members[name].parent, copy[name].parent
        for held in checkout.files(theirs, NATIVE_SOURCES):
            inner = held.relative_to(theirs)
            # A lone module's folder holds other code too.
            related = copy[name].stem == "__init__" or len(inner.parts) == 1
            if related and os.path.isfile(ours / inner):
                yield held.relative_to(checkout.top).as_posix(), ours / inner, held


def _lines(file: Path) -> list[bytes]:
    """Line ends do not count. A compiled module cannot be held against its source."""
    if file.suffix not in {".py", *NATIVE_SOURCES}:
        raise OSError(f"{file} is no source")
    return file.read_bytes().splitlines()


def _spell(path: Path, checkout: Checkout | None) -> str:
    """Reports are shared, so the user's own folder goes unnamed."""
    home = Path(os.path.expanduser("~")).resolve()
    if checkout is not None and path.is_relative_to(checkout.top):
        return printable(f"./{path.relative_to(checkout.top)}")
    if home != home.parent and path.is_relative_to(home):
        path = "~" / path.relative_to(home)
    return printable(str(path))
