"""What `kernels` may name. Only a run imports the functions."""

from certify.core.wording import suggestion
from certify.protocol import Setup, UsageError
from harnesses.operators import REGISTRY


def check_replacements(setup: Setup) -> None:
    for operator, target in setup.side.kernels.items():
        key = f"{setup.role}.kernels.{operator}"
        if operator not in REGISTRY:
            hint = suggestion(operator, REGISTRY)
            raise UsageError(f"{key} is no operator.{hint} Use {', '.join(REGISTRY)}.")
        if ":" not in target:
            raise UsageError(f"{key}={target} names no function. Write package.module:function.")
