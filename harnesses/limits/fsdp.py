"""What `engine: fsdp` can run: Transformers' models and options, over ranks."""

from dataclasses import replace
from typing import Any

from certify.protocol import Setup, UsageError
from harnesses.limits import transformers
from harnesses.limits.transformers import check_cpu, check_installed, foresee_options

__all__ = ["check_cpu", "check_installed", "check_model", "check_settings", "foresee_options"]

CHECKPOINTING = "gradient_checkpointing"
WHOLE_IN_STOCK = "attention sinks", "latent attention"
CAPABILITIES = replace(
    transformers.CAPABILITIES,
    roles=("training",),
    placements=("dedicated",),
    parallelism=("dp", "tp", "cp"),
    recipes=False,
)


def model_options(setup: Setup) -> dict[str, Any]:
    return {key: it for key, it in setup.side.engine_options.items() if key != CHECKPOINTING}


def check_settings(setup: Setup) -> None:
    config, side = setup.config, setup.side
    if setup.role != "training":
        raise UsageError("generation.engine=fsdp cannot generate. Use vllm or transformers.")
    training = side.model_copy(update={"options": model_options(setup)})
    transformers.check_settings(
        replace(setup, config=config.model_copy(update={"training": training}))
    )
    if not isinstance(checkpointing := side.options.get(CHECKPOINTING, False), bool):
        raise UsageError(f"training.options.{CHECKPOINTING}={checkpointing} is not true or false.")
    if checkpointing and config.router_replay:
        raise UsageError(
            "router_replay does not reach recomputed layers. Remove "
            f"training.options.{CHECKPOINTING}."
        )
    if side.stack != "invariant" and side.layout.cp > 1:
        raise UsageError(
            "Transformers' own attention has no context parallelism. Set training.layout.cp=1, or "
            "training.stack=invariant."
        )
    if side.stack != "invariant" and side.layout.tp > 1 and config.lora:
        raise UsageError(
            "PEFT's own forward pass takes no DTensor. Set training.layout.tp=1, or "
            "training.stack=invariant."
        )


def check_model(setup: Setup) -> None:
    transformers.check_model(setup)
    spec, tp = setup.model.spec, setup.side.layout.tp
    if tp == 1:
        return
    spec.require_blocks(f"training.layout.tp={tp}")
    missing = [it for it in spec.needs if it in WHOLE_IN_STOCK]
    if missing and setup.side.stack != "invariant":
        raise UsageError(
            f"Transformers' own forward pass cannot split {missing[0]} by DTensor's TP. Set "
            "training.layout.tp=1, or training.stack=invariant."
        )
    mlps = spec.mlp, spec.moe and spec.moe.shared
    sizes = {spec.attention.kv_heads: "key heads"} | {it.width: "MLP channels" for it in mlps if it}
    for size, what in sizes.items():
        if size % tp:
            raise UsageError(
                f"training.layout.tp={tp} does not divide the model's {size} {what}. Use a divisor."
            )
