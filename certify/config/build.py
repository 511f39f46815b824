"""From plain data to a checked config."""

from certify.config.tree import Places, Tree
from certify.config.validate import validate
from certify.core.errors import UsageError
from certify.core.maps import leaves
from certify.core.resolved import DEFAULT, Setting
from certify.core.schema import ROLES, Config
from certify.core.wording import shown
from certify.families import presets


def build_config(tree: Tree, places: Places) -> Config:
    config = validate(tree, places)
    _check_environment(config, places)
    return _with_weights(config, places)


def settings_of(config: Config, places: Places) -> dict[str, Setting]:
    return {
        ".".join(key): Setting(value, ".".join(key), places.get(key, DEFAULT))
        for key, value in leaves(config.model_dump(mode="json"))
    }


def _check_environment(config: Config, places: Places) -> None:
    for role in ROLES:
        env = config.side(role).options.get("env", {})
        if not isinstance(env, dict) or not all(
            name and "=" not in name and isinstance(value, str) and "\0" not in name + value
            for name, value in env.items()
        ):
            raise UsageError(
                f"{places[role, 'options', 'env']}: {role}.options.env={shown(env)} is not valid. "
                "Use a map of variables, such as {NAME: value}."
            )


def _with_weights(config: Config, places: Places) -> Config:
    model = config.model
    is_preset = model.name in presets()
    if is_preset and model.weights == "checkpoint":
        raise UsageError(
            f"{places['model', 'weights']}: model.weights=checkpoint, but the preset {model.name} "
            "has no checkpoint. Use model.weights=synthetic, or name a hub model or a folder."
        )
    weights = model.weights or ("synthetic" if is_preset else "checkpoint")
    return config.model_copy(update={"model": model.model_copy(update={"weights": weights})})
