"""What we rely on inside vLLM beyond its plugin interfaces, each checked before it is used.

Releases are told apart by what they have, never by their number. Importing this package does not
import vLLM, which reads its environment when it is imported.
"""

from harnesses.vllm.compat.architectures import (
    building_latent_attention,
    lacks_class,
    own_keys,
    state_bytes,
    takes_media,
    text_config,
    text_model,
    use_portable_models,
)
from harnesses.vllm.compat.groups import nccl_of
from harnesses.vllm.compat.internals import Internals, Pass
from harnesses.vllm.compat.models import (
    attention_context,
    backends,
    derives_weights,
    gate,
    load_weights,
    local_experts,
    may_take_output,
    module_kind,
    normalises_heads,
    routed_experts,
    routers,
)
from harnesses.vllm.compat.runners import internals_of
from harnesses.vllm.compat.samplers import sampler_of
from harnesses.vllm.compat.seams import has_module, patched, replace, require, wrap
from harnesses.vllm.compat.startup import (
    around_loading,
    break_graphs_at_attention,
    inspect_models_in_process,
    newer_features,
    skip_delta_warmup,
    skip_foreign_warmup,
    skip_jit_warmup,
)

__all__ = [
    "Internals",
    "Pass",
    "around_loading",
    "attention_context",
    "backends",
    "break_graphs_at_attention",
    "building_latent_attention",
    "derives_weights",
    "gate",
    "has_module",
    "inspect_models_in_process",
    "internals_of",
    "lacks_class",
    "load_weights",
    "local_experts",
    "may_take_output",
    "module_kind",
    "nccl_of",
    "newer_features",
    "normalises_heads",
    "own_keys",
    "patched",
    "replace",
    "require",
    "routed_experts",
    "routers",
    "sampler_of",
    "skip_delta_warmup",
    "skip_foreign_warmup",
    "skip_jit_warmup",
    "state_bytes",
    "takes_media",
    "text_config",
    "text_model",
    "use_portable_models",
    "wrap",
]
