"""What `run` refuses before it starts an engine, as far as that needs no network."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata

from certify.config.presets import presets
from certify.config.resolved import Finding, Resolved, Setting
from certify.config.schema import ROLES, Config
from certify.config.wording import suggestion
from certify.errors import UsageError
from certify.running.support import check_config


def refusals(resolved: Resolved) -> Iterator[Finding]:
    config, settings = resolved.config, resolved.settings
    refused = {it.setting.key for it in resolved.findings if it.kind == "unsupported"}
    checks: dict[str, Callable[[], object]] = {
        "config": partial(_combination, config),
        "prompts": partial(_prompts, config),
        "precision.recipe": partial(_precision_file, config),
        **{f"{role}.engine": partial(_engine, config.side(role).engine) for role in ROLES},
    }
    for name, check in checks.items():
        try:
            check()
        except UsageError as error:
            named = (it for key, it in settings.items() if key in str(error))
            setting = settings.get(name) or next(named, Setting(None, name))
            if setting.key not in refused:
                yield Finding("unsupported", setting, str(error), "")


def _combination(config: Config) -> None:
    """No other interpreter is started here."""
    sides = {str(role): config.side(role).model_copy(update={"python": None}) for role in ROLES}
    check_config(config.model_copy(update=sides))


def _engine(name: str) -> None:
    names = sorted(metadata.entry_points(group="certify.harnesses").names)
    if ":" not in name and name not in names:
        raise UsageError(
            f"There is no such engine.{suggestion(name, names)} "
            f"Use {', '.join(names)}, or package.module:Class."
        )


def _prompts(config: Config) -> None:
    if config.prompts is not None:
        from certify.inputs.prompts import load_prompts

        load_prompts(config.prompts)


def _precision_file(config: Config) -> None:
    if config.precision.recipe is not None:
        from certify.inputs.model import resolve_model
        from certify.precision.assignment import assign
        from certify.precision.recipe import Recipe, locate_recipe

        Recipe(locate_recipe(config.precision.recipe))
        if config.model.name in presets():
            assign(config.precision, resolve_model(config.model)).check(config)
