"""What no engine can do with a model whose family is unknown."""

from certify.protocol import Setup


def check_settings(setup: Setup) -> None:
    config = setup.config
    asked = {
        f"{setup.role}.stack=invariant": setup.side.stack == "invariant",
        "router_replay": config.router_replay,
        "precision.router=fp64": config.precision.router == "fp64",
        "lora": config.lora,
    }
    for setting in filter(asked.get, asked):
        setup.model.spec.require_blocks(setting)
