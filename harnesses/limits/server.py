"""What a run with `generation.url` can be."""

from certify.core.schema import Side
from certify.protocol import Capabilities, Setup, UsageError

# `stack` and `layout` are the user's word. The trainer follows the layout's tensor parallelism.
CAPABILITIES = Capabilities(
    stacks=("invariant", "native", "stock"),
    roles=("generation",),
    dtypes=("bf16", "fp16", "fp32"),
    parallelism=("tp", "pp", "ep", "etp", "dp"),
    features=frozenset({"batching", "prompt_logprobs"}),
    forcing=False,
)


def check_settings(setup: Setup) -> None:
    side = setup.side
    if side.url is None:
        raise UsageError("generation.engine=server names no server. Set generation.url instead.")
    if side.engine not in (Side().engine, "server", "sglang", "vllm"):
        raise UsageError(
            f"generation.url names a vLLM or SGLang server, but generation.engine={side.engine}. "
            "Remove either."
        )
    for key in (key for key in ("kernels", "options") if getattr(side, key)):
        raise UsageError(
            f"generation.{key} would be ignored: the server at generation.url runs as it was "
            "started. Remove it."
        )
    if setup.config.bench.enabled:
        raise UsageError("bench cannot time the server at generation.url. Turn it off.")


def check_model(setup: Setup) -> None:
    if setup.model.synthetic_seed is not None or setup.config.model.layers:
        raise UsageError(
            "The server at generation.url has a whole checkpoint, but the trainer would have "
            "synthetic weights or fewer layers. Set model.name to that checkpoint, and leave "
            "model.weights and model.layers unset."
        )


def check_installed(setup: Setup) -> None:
    """The server has its own environment, its own options and its own device."""


foresee_options = check_cpu = check_installed
