"""Everything that we rely on inside Transformers, each checked before it is used."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cache, partial, wraps
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import _disable_current_modes
from transformers.utils import chat_template_utils

from harnesses.common.forwards import is_one_of, is_patched, is_replaced
from harnesses.common.patching import Seams
from harnesses.limits.releases import TESTED
from harnesses.limits.transformers import check_release

_seams = Seams(
    lambda: f"Transformers {transformers.__version__}", f"Install {TESTED['transformers'][-1]}."
)

ATTENTION = "certify_invariant"
RECURRENT_LAYERS = ("linear_attention", "mamba")  # In `layer_types`. The second is the older name.
ROW_PARALLEL = ("o_proj", "down_proj", "out_proj")
DELTA_PROJECTIONS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
# The end of a module's class name, and the attributes that our forward pass for it reads.
MODULE_KINDS = {
    "RMSNorm": ("weight",),
    "ScaledWordEmbedding": ("weight", "embed_scale"),
    "RotaryEmbedding": (),
    "Mamba2Mixer": ("in_proj", "conv1d", "A_log", "D", "dt_bias", "norm", "out_proj", "layer_idx"),
    "GatedDeltaNet": (*DELTA_PROJECTIONS, "conv1d", "A_log", "dt_bias", "norm", "out_proj"),
    "MLP": ("up_proj", "down_proj"),
    "TopKRouter": ("weight", "top_k"),
    "Experts": ("down_proj",),
    # Their names do not tell these apart: see `_by_parts`.
    "GatedAttention": ("q_norm", "k_norm", "head_dim", "scaling", "attention_dropout", "layer_idx"),
    "LatentAttention": (
        *("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_head_dim", "num_heads"),
        *("kv_a_proj_with_mqa", "kv_a_layernorm", "attention_dropout", "layer_idx"),
    ),
    "SharedGateMoE": ("gate", "experts", "shared_expert"),
    "RoutedMoE": ("router", "experts"),
}


def check_version() -> None:
    check_release(transformers.__version__)


def warp(logits: torch.Tensor, temperature: float, top_k: int | None, top_p: float) -> torch.Tensor:
    """What `generate` does to logits before it samples."""
    warpers = transformers.LogitsProcessorList()
    if temperature != 1:
        warpers.append(transformers.TemperatureLogitsWarper(temperature))
    if top_k is not None:
        warpers.append(transformers.TopKLogitsWarper(top_k))
    if top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(top_p))
    return warpers(None, logits.float())


def template_date(date: datetime) -> AbstractContextManager:
    """Stop the clock of chat templates. Newer releases take no function as a template variable."""
    stopped = type("Stopped", (datetime,), {"now": staticmethod(lambda: date)})
    return _seams.patched(chat_template_utils, "datetime", stopped)


def module_kind(module: torch.nn.Module) -> str | None:
    if is_one_of(module, torch.nn.Linear):
        return "Linear"
    name = type(module).__name__.replace("NaiveMoe", "Experts")  # The first is the older name.
    by_name = (kind for kind in MODULE_KINDS if name.lower().endswith(kind.lower()))
    if kind := _by_parts(name, module._modules) or next(by_name, None):
        _seams.require(module, *MODULE_KINDS[kind])
    return kind


def _by_parts(name: str, parts: dict[str, Any]) -> str | None:
    if "kv_b_proj" in parts:
        return "LatentAttention"
    if "q_proj" in parts and parts["q_proj"].out_features == 2 * parts["o_proj"].in_features:
        return "GatedAttention"
    if "shared_expert_gate" in parts:
        return "SharedGateMoE"
    return "RoutedMoE" if name.endswith("MLP") and "experts" in parts else None


def norm_epsilon(norm: Any, offset: bool) -> float:
    """Its name differs between the norms that add 1 to their weight and those that do not."""
    name = "eps" if offset else "variance_epsilon"
    _seams.require(norm, name)
    return getattr(norm, name)


def is_transposed(experts: Any) -> bool:
    """Whether its weights are [experts, inputs, outputs]."""
    return getattr(experts, "is_transposed", False)


def decoder(model: Any) -> Any:
    """The module that holds the layers, which a multimodal model has beside its encoders."""
    return getattr(model.base_model, "language_model", model.base_model)


def has_images(inputs: dict[str, Any]) -> bool:
    """Or videos, as pixels, already encoded, or marked among the tokens."""
    pixels = (value for name, value in inputs.items() if name.startswith("pixel_values"))
    given = *pixels, *(inputs.get("mm_encoder_outputs") or {}).values()
    marks = (inputs.get(name) for name in ("token_type_ids", "mm_token_type_ids"))
    return any(it is not None for it in given) or any(it is not None and it.any() for it in marks)


def cache_of(inputs: dict[str, Any]) -> Any:
    """Newer releases call a forward pass's `past_key_values` argument `cache`."""
    given = (inputs.get(name) for name in ("cache", "past_key_values", "cache_params"))
    return next((it for it in given if it is not None), None)


def by_name(model: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A forward pass's arguments. Their order differs from model to model."""
    names = inspect.signature(model.forward).parameters if args else ()
    return dict(zip(names, args, strict=False)) | kwargs


def recurrent_states(layer: Any) -> Any:
    """The convolution's and the scan's state in a layer of a cache, or None before any pass."""
    _seams.require(layer, "has_previous_state", "conv_states", "recurrent_states")
    if getattr(layer, "record_past", False):
        raise ValueError("an invariant recurrent layer keeps no past states to roll back to")
    held = layer.conv_states, layer.recurrent_states, layer.has_previous_state
    conv, scan, started = held if _has_one_state(layer) else (it[0] for it in held)
    return (conv, scan) if started else None


def set_recurrent_states(layer: Any, conv: torch.Tensor, scan: torch.Tensor) -> None:
    layer.lazy_initialization(conv, scan)
    if _has_one_state(layer):
        layer.conv_states, layer.recurrent_states, layer.has_previous_state = conv, scan, True
    else:
        layer.conv_states[0], layer.recurrent_states[0] = conv, scan
        layer.has_previous_state[0] = True


def _has_one_state(layer: Any) -> bool:
    """In newer releases, a layer of a cache holds several of each."""
    return isinstance(layer.has_previous_state, bool)


def modernise(model: Any) -> None:
    """Make an older release's model pass on what a newer one does. No value changes."""
    for block in model.modules():
        if _chooses_experts(block):
            block.gate.top_k, block.gate.forward = block.top_k, partial(_score_and_choose, block)
            block.route_tokens_to_experts = _ids_and_probs
        elif (mixer := _recurrent_mixer(block)) and not hasattr(block, "passes_inputs"):
            block.passes_inputs = True
            block.register_forward_pre_hook(_pack_inputs, with_kwargs=True)
            mixer.register_forward_pre_hook(_unpack_inputs, with_kwargs=True)


def _recurrent_mixer(block: Any) -> Any:
    """Of a decoder layer that has one, and says so as older releases do."""
    if vars(block).get("block_type") == "mamba":
        return block.mixer
    older = vars(block).get("layer_type") == "linear_attention"
    return block._modules.get("linear_attn") if older else None


def _chooses_experts(block: Any) -> bool:
    """Whether it still does so itself, from the logits that are all that its router returns."""
    return (
        inspect.ismethod(getattr(block, "route_tokens_to_experts", None))
        and type(block.gate).__name__.endswith("TopkRouter")
        and inspect.getsource(type(block.gate).forward).rstrip().endswith("return router_logits")
    )


def _score_and_choose(block: Any, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits = type(block.gate).forward(block.gate, x)
    ids, probs = type(block).route_tokens_to_experts(block, logits)
    return logits, probs, ids


def _ids_and_probs(routed: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return routed[2], routed[1]


def _pack_inputs(block: Any, args: tuple, inputs: dict[str, Any]) -> Any:
    """The block hands its mixer only the cache and the mask, which ours does not read."""
    ours = is_replaced(_recurrent_mixer(block))
    return args, (inputs | {"attention_mask": inputs} if ours else inputs)


def _unpack_inputs(mixer: Any, args: tuple, inputs: dict[str, Any]) -> Any:
    return args, (inputs | inputs["attention_mask"] if is_replaced(mixer) else inputs)


def count_recurrent_columns(layer: Any, columns: int) -> None:
    """In newer releases, a cache's length is that of its first layer, of whatever kind."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(columns)


def follow_time_step_limit(model: Any) -> None:
    """Older releases clamp Mamba's steps at `time_step_min`, which only initialises them.

    The oldest also pass a wrong state from chunk to chunk. Their Mamba2 model has neither fault.
    """
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = tuple(model.config.time_step_limit)
            if "states_permuted" in inspect.getsource(type(module)):
                from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

                module.torch_forward = partial(Mamba2Mixer.torch_forward, module)


def cache_argument(model: Any) -> str:
    known = inspect.signature(model.forward).parameters
    return "cache" if "cache" in known else "past_key_values"


def router_output(
    router: Any, probs: torch.Tensor, ids: torch.Tensor, logits: torch.Tensor | None = None
) -> tuple[Any, ...]:
    """In the order that the block expects. Only a loss reads the logits."""
    if logits is not None and _softmaxes(type(router).forward):
        with _disable_current_modes():  # It reaches no logprob, so it is no uncovered reduction.
            logits = logits.softmax(-1)
    return router_parts(router, (logits, probs, ids))


def router_parts(router: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
    """A router's (logits, probs, ids)."""
    return output[::-1] if _ids_come_first(type(router).forward) else output


@cache
def _ids_come_first(forward: Callable[..., Any]) -> bool:
    """In older releases, some routers return their results the other way round."""
    return bool(re.search(r"return \w*ind(ex|ices),", inspect.getsource(forward)))


def stock_logits(router: Any, logits: torch.Tensor) -> torch.Tensor:
    """In float32, from what a stock router gave as such."""
    return logits.float().log() if _softmaxes(type(router).forward) else logits.float()


@cache
def _softmaxes(forward: Callable[..., Any]) -> bool:
    """In older releases, some routers give their auxiliary loss probabilities, and not logits."""
    return bool(re.search(r"router_logits = \S*softmax", inspect.getsource(forward)))


def drop_hub_kernels(model: Any) -> None:
    """While they are on, each `train()` and `eval()` puts their forward passes over ours."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False


def use_attention(model: Any, attention: Callable[..., Any]) -> None:
    """With no mask function registered under its name, Transformers builds no mask for it."""
    config = model.config.get_text_config()
    _seams.require(config, "_attn_implementation")
    transformers.AttentionInterface.register(ATTENTION, attention)
    config._attn_implementation = ATTENTION


def has_attention(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == ATTENTION


def let_rotary_be_a_function(model: Any) -> None:
    """Where a rotary module returns a function in place of cos, apply that to q and k.

    Attention layers call a global of their module. Other models in the process pass tensors, and
    still reach the original.
    """
    modeling: Any = sys.modules[type(model.base_model).__module__]
    _seams.require(modeling, "apply_rotary_pos_emb")
    original = modeling.apply_rotary_pos_emb
    if hasattr(original, "takes_functions"):
        return

    @wraps(original, updated=())
    def apply(q: torch.Tensor, k: torch.Tensor, cos: Any, *args: Any, **kwargs: Any) -> Any:
        return (cos(q), cos(k)) if callable(cos) else original(q, k, cos, *args, **kwargs)

    apply.takes_functions = True  # type: ignore[attr-defined]
    modeling.apply_rotary_pos_emb = apply


def rebuild_buffers(model: Any, device: torch.device) -> None:
    """A model made on the meta device has no values in the buffers that no checkpoint holds."""
    base, embeddings = model.base_model, model.get_input_embeddings()
    if hasattr(base, "rotary_emb"):
        base.rotary_emb = type(base.rotary_emb)(model.config).to(device)
    if module_kind(embeddings) == "ScaledWordEmbedding":
        _seams.require(embeddings, "scalar_embed_scale")
        embeddings.embed_scale = torch.tensor(embeddings.scalar_embed_scale, device=device)


def is_widened(model: Any, path: str, dtype: torch.dtype) -> bool:
    """Whether Transformers' loader keeps this module in float32 when it is asked for `dtype`."""
    kept = model._keep_in_fp32_modules or ()
    return dtype == torch.float16 and path.rpartition(".")[2] in kept


def may_be_adapted(linear: Any) -> bool:
    """A patched linear may be an adapter. Accelerate's patch only moves tensors between devices."""
    return is_patched(linear) and not hasattr(linear, "_hf_hook")


def head_widens(model: Any) -> bool:
    """Whether FSDP2 gives the head's result another dtype than its weights'."""
    head = getattr(model, "lm_head", None)
    policy = head._get_fsdp_state()._mp_policy if isinstance(head, FSDPModule) else None
    return policy is not None and policy.output_dtype not in (None, policy.param_dtype)
