"""What the switches share in reading a job's settings."""

import os
from collections.abc import Mapping
from typing import Any

from certify.protocol import UsageError
from harnesses.vllm import plugin


def refuse_settings(framework: str, gaps: Mapping[str, Any]) -> None:
    """Each key is what to do about a setting, and its value is true if that setting is there."""
    if fixes := [fix for fix, present in gaps.items() if present]:
        raise UsageError(f"This {framework} job cannot be bitwise as it is. {' '.join(fixes)}")


def switch_on_vllm() -> None:
    """For the engines of this process and of its children."""
    os.environ[plugin.INVARIANT] = "1"
    plugin.register()


def slices_for(tp: int, expert_tp: int) -> dict[str, int]:
    """The arguments of `make_invariant` that follow generation at these sizes."""
    variables = os.environ.get(plugin.ROW_SLICES), os.environ.get(plugin.EXPERT_SLICES)
    return {"slices": int(variables[0] or tp), "expert_slices": int(variables[1] or expert_tp)}
