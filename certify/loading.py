"""A config from a file, which may be a framework's recipe, and dotted overrides."""

import os
from collections.abc import Sequence
from pathlib import Path

from certify.config.build import build_config, settings_of
from certify.config.tree import read_file, read_override
from certify.core.errors import UsageError
from certify.core.maps import merge
from certify.core.resolved import Resolved
from certify.core.schema import Config
from certify.core.wording import shown, suggestion
from certify.frameworks import FRAMEWORKS


def load_config(config: str | None, overrides: Sequence[str] = ()) -> Config:
    """Read `config`, a file or a shipped config's name, and apply each `key=value` in turn."""
    return runnable(resolve(config, overrides)).config


def resolve(config: str | None, overrides: Sequence[str] = ()) -> Resolved:
    """The same, but a recipe's unsupported keys are findings, and not errors."""
    path = None if config is None else _locate(config)
    tree, places = ({}, {}) if path is None else read_file(path)
    for framework in FRAMEWORKS.values():
        if path and (recipe := framework.translate(path, tree, places, overrides)):
            return recipe
    for override in overrides:
        change, changed = read_override(override)
        tree = merge(tree, change)
        places |= changed
    result = build_config(tree, places)
    return Resolved(result, settings_of(result, places), [] if path is None else [str(path)])


def runnable(resolved: Resolved) -> Resolved:
    refusals = [
        f"{it.setting.key}={shown(it.setting.value)} ({it.setting.place}): {it.problem} {it.fix}"
        for it in resolved.findings
        if it.kind == "unsupported"
    ]
    if refusals:
        raise UsageError(f"The recipe has unsupported settings. {' '.join(refusals)}")
    return resolved


def shipped_configs() -> dict[str, Path]:
    """The ready configs by name. A wheel has them in the package, a checkout beside it."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for path in sorted(folder.rglob("*.yaml"))
    }


def _locate(config: str) -> Path:
    path = os.path.expanduser(config)
    if os.path.exists(path) and not os.path.isdir(path):
        return Path(path)
    shipped = shipped_configs()
    name = config.removesuffix(".yaml").removeprefix("configs/")
    if name in shipped:
        return shipped[name]
    raise UsageError(
        f"The config {config!r} is neither a file nor a shipped config."
        f"{suggestion(name, shipped)} Name a YAML file or one of: {', '.join(shipped)}."
    )
