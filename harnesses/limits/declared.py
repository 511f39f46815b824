"""The fields of an installed engine's dataclasses, read from its source without importing it."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def declared_fields(module: str, name: str) -> frozenset[str]:
    """Those that the class itself declares. It is empty if there is no such source."""
    package, *inner = module.split(".")
    folders = (spec := find_spec(package)) and spec.submodule_search_locations
    files = (Path(folder, *inner).with_suffix(".py") for folder in folders or ())
    return frozenset(
        field.target.id
        for file in files
        if file.is_file()
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name == name
        for field in node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
        if "InitVar" not in ast.unparse(field.annotation)
    )
