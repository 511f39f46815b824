"""A config from a file, which may be a framework's recipe, and dotted overrides."""

import os
from collections.abc import Sequence
from pathlib import Path

from certify.config.build import build_config, settings_of
from certify.config.tree import Tree, is_ours, override_key, read_file, read_override
from certify.core.errors import UsageError
from certify.core.maps import merge
from certify.core.resolved import Resolved
from certify.core.schema import Config
from certify.core.wording import shown, suggestion
from certify.frameworks import FRAMEWORKS
from certify.frameworks.base import Framework, Launch


def load_config(config: str | None, overrides: Sequence[str] = ()) -> Config:
    """Read `config`, a file or a shipped config's name, and apply each `key=value` in turn."""
    return runnable(resolve(config, overrides)).config


def resolve(
    config: str | None,
    overrides: Sequence[str] = (),
    framework: str | None = None,
    arguments: Sequence[str] = (),
) -> Resolved:
    """The same, but a recipe's unsupported keys are findings. `arguments` are its framework's."""
    path = None if config is None else _locate(config)
    if path and path.suffix == ".sh":
        raise UsageError(
            f"{path} is a script, and certify runs none. Pass the arguments of its last command "
            "after --, with --framework."
        )
    tree, places = ({}, {}) if path is None else read_file(path)
    # Among a framework's flags, one of our overrides would pass for a flag's value.
    ours = [word for word in arguments if "=" in word and is_ours(override_key(word))]
    overrides, arguments = [*overrides, *ours], [word for word in arguments if word not in ours]
    if owner := _framework(framework, path, tree):
        return owner.translate(Launch(path, tree, places, arguments, overrides))
    if arguments:
        raise UsageError(
            f"After -- comes {shown(arguments[0])}, but no framework is named. "
            f"Add --framework {'|'.join(FRAMEWORKS)}."
        )
    for override in overrides:
        change, changed = read_override(override)
        tree = merge(tree, change)
        places |= changed
    result = build_config(tree, places)
    return Resolved(result, settings_of(result, places), [] if path is None else [str(path)])


def _framework(name: str | None, path: Path | None, tree: Tree) -> Framework | None:
    plain = next((key for key, it in FRAMEWORKS.items() if it.recognises(tree)), None)
    if name is not None and name not in FRAMEWORKS:
        raise UsageError(
            f"--framework {shown(name)} is not known.{suggestion(name, FRAMEWORKS)} "
            f"Use {', '.join(FRAMEWORKS)}."
        )
    if name and plain and not FRAMEWORKS[name].recognises(tree):
        raise UsageError(f"{path} is a recipe for {plain}, not {name}. Leave --framework out.")
    return FRAMEWORKS.get(name or plain or "")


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
