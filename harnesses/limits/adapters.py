"""What a trainer needs for `lora`."""

from importlib.util import find_spec

from certify.protocol import Setup, UsageError


def check_installed(setup: Setup) -> None:
    if setup.config.lora and setup.role == "training" and not find_spec("peft"):
        raise UsageError("lora needs PEFT, which is not installed. Run pip install peft.")


def check_settings(setup: Setup) -> None:
    if setup.config.lora and setup.config.precision.recipe:
        raise UsageError("lora merges adapters into BF16 weights. Remove precision.recipe.")
