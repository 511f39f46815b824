"""Describe the public surface. At a release, this writes the file that later ones are held to:

python -m tests.ci.surface > tests/ci/surfaces/COMMIT.json
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil

import typer

from certify import cli
from certify.core.schema import Config
from certify.loading import shipped_configs

MODULES = (
    "certify",
    "certify.protocol",
    "harnesses",
    "harnesses.kernels",
    "harnesses.megatron",
    "harnesses.transformers",
    "harnesses.vllm",
)


def parameters(function):
    """As they are written in a signature, with `=` for one that has a default."""
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*,"}
    return [
        marks.get(it.kind.name, "") + it.name + "=" * (it.default is not it.empty)
        for it in inspect.signature(function).parameters.values()
    ]


def _is_ours(value):
    return getattr(value, "__module__", "").startswith(("certify", "harnesses"))


def _describe(path):
    value = pkgutil.resolve_name(path)
    if not _is_ours(value) or not callable(value):
        yield path, None
    elif not inspect.isclass(value):
        yield path, parameters(value)
    else:
        built_here = dataclasses.is_dataclass(value) or _is_ours(value.__init__)
        yield path, parameters(value) if built_here else None
        for name, member in inspect.getmembers(value):
            method = inspect.isfunction(member) and _is_ours(member)
            if not name.startswith("_") and (method or isinstance(member, property)):
                yield f"{path}.{name}", parameters(member) if method else None


def _keys(tree, prefix=""):
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def surface():
    exported = {it: getattr(importlib.import_module(it), "__all__", ()) for it in MODULES}
    paths = [f"{module}:{name}" for module, names in exported.items() for name in names]
    commands = typer.main.get_command(cli.app).commands
    flags = [
        f"{name} {flag}"
        for name, command in commands.items()
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("-")
    ]
    return {
        "python": dict(entry for path in paths for entry in _describe(path)),
        "commands": sorted([*commands, *flags]),
        "config keys": sorted(_keys(Config().model_dump())),
        "configs": sorted(shipped_configs()),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
