"""From a config to SGLang's environment and server arguments, and back to what took effect."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from certify.core.wording import suggestion
from certify.protocol import Feature, Setup, UsageError
from harnesses.common.platform import DTYPES
from harnesses.limits import sglang as limits

# Outside `quick`. SGLang admits a request only if its last token will fit too.
CACHE_TOKENS = 53_248
LONGEST_PROMPT = 8192  # Of those that certify makes up, outside `full`.
RESERVED = 6  # SGLang takes no prompt that comes closer than this to its context length.
REPORTED = (
    "attention_backend",
    "chunked_prefill_size",
    "context_length",
    "disable_overlap_schedule",
    "disable_radix_cache",
    "enable_deterministic_inference",
    "max_running_requests",
    "max_total_tokens",
    "moe_runner_backend",
    "page_size",
    "sampling_backend",
)


def set_environment(setup: Setup, on_cpu: bool, folder: Path) -> None:
    """Before SGLang is imported. Only `options.env` can take it off loopback."""
    ours = {
        "SGLANG_HOST_IP": "127.0.0.1",  # It would otherwise dial out to learn its own address.
        # The harness has joined the ranks already. Were it ever used, a TCP store binds 0.0.0.0.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "store").as_uri(),
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(_other_models(setup.model.config["model_type"])),
    }
    if on_cpu:
        ours |= {
            "SGLANG_USE_CPU_ENGINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "TORCH_COMPILE_DISABLE": "1",
            # It wants a NUMA node or an entry here for each rank, but binds only with AMX kernels.
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * setup.rank.count),
        }
    os.environ.update(ours | setup.side.environment | limits.fixed_environment(setup))


def _other_models(module: str) -> list[str]:
    """SGLang would import all of its hundreds of models at each start."""
    spec = find_spec("sglang")
    assert spec and spec.origin
    names = {file.stem for file in Path(spec.origin).parent.glob("srt/models/*.py")}
    return sorted(names - {module}) if module in names else []


def server_args(setup: Setup, device: str, folder: Path, **own: Any) -> Any:
    """A resolved `ServerArgs`, whose model is a lone config.json in `folder`."""
    from sglang.srt.server_args import ServerArgs

    (folder / "config.json").write_text(json.dumps(setup.model.config))
    layout, options = setup.side.layout, setup.side.engine_options
    for key in options.keys() - (known := set(ServerArgs.__struct_fields__)):
        hint = suggestion(key, known) or " Use the names of sglang.ServerArgs."
        raise UsageError(f"generation.options.{key} is no setting of SGLang.{hint}")
    fixed = limits.FIXED | {
        "model_path": str(folder),
        "device": device,
        "dtype": str(DTYPES[setup.config.precision.dtype]).removeprefix("torch."),
        "random_seed": setup.config.sampling.seed % 2**31,
        "tp_size": layout.tp,
        "ep_size": layout.ep,
        "enable_deterministic_inference": setup.side.stack == "native",
    }
    try:
        arguments = ServerArgs(**defaults(setup) | options | fixed | own)
        arguments.resolve_once()
        arguments.check_server_args()
    except UsageError:
        raise
    except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
        reason = " ".join(str(error).split())[:400]
        raise UsageError(f"SGLang refuses this model, layout or options: {reason}") from None
    return arguments


def defaults(setup: Setup) -> dict[str, Any]:
    """Where certify's differ from SGLang's, which would leave the trainer no memory."""
    config, options = setup.config, setup.side.engine_options
    chosen = {"max_running_requests": 384, "chunked_prefill_size": 8192}
    if {"mem_fraction_static", "max_total_tokens"} & options.keys():
        return chosen
    longest = setup.model.spec.context
    if isinstance(asked := options.get("context_length"), int):
        longest = asked
    elif config.suite != "full" and config.prompts is None:
        longest = min(longest, LONGEST_PROMPT + config.sampling.max_new_tokens + RESERVED)
    tokens = max(longest, 0 if config.suite == "quick" else CACHE_TOKENS) + 1024
    return chosen | {"context_length": longest, "max_total_tokens": tokens}


def graphs(resolved: dict[str, Any]) -> dict[str, str]:
    """The kind of CUDA graph for each phase. A CPU has none."""
    if resolved["device"] == "cpu":
        return {}
    kinds = {phase: it["backend"] for phase, it in resolved["cuda_graph_config"].items()}
    return {phase: kind for phase, kind in kinds.items() if kind != "disabled"}


def features(resolved: dict[str, Any]) -> frozenset[Feature]:
    batches = resolved["max_running_requests"] > 1
    present: dict[Feature, bool] = {
        "batching": batches,
        "arrivals": batches,
        "preemption": batches,
        "chunked_prefill": resolved["chunked_prefill_size"] > 0,
        "prefix_cache": not resolved["disable_radix_cache"],
        "graphs": "decode" in graphs(resolved),
        "tied_routers": True,
        "stopping": True,
        "prompt_logprobs": True,
    }
    return frozenset(feature for feature, on in present.items() if on)


def effective(setup: Setup, resolved: dict[str, Any]) -> dict[str, Any]:
    """The user's options, and what SGLang made of the settings that decide its schedules."""
    chosen = {name: resolved[name] for name in REPORTED}
    return setup.side.engine_options | chosen | {"cuda_graphs": graphs(resolved)}
