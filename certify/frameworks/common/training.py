"""The trainers and their adapters, which every framework sets up alike."""

from dataclasses import replace

from certify.core.resolved import Setting
from certify.core.schema import Role
from certify.frameworks.common.draft import Draft
from certify.frameworks.common.recipe import KeyReader

MEGATRON_LAYOUT = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "etp",
}
# These choose among Megatron's kernels.
MEGATRON_KERNELS = (
    "apply_rope_fusion",
    "attention_backend",
    "attention_softmax_in_fp32",
    "batch_invariant_backend",
    "batch_invariant_collective",
    "batch_invariant_peer_tp_size",
    "bias_activation_fusion",
    "bias_dropout_fusion",
    "cp_comm_type",
    "deterministic_mode",
    "flash_attention_version",
    "inference_grouped_gemm_backend",
    "inference_moe_token_dispatcher_type",
    "masked_softmax_fusion",
    "moe_enable_deepep",
    "moe_ep_invariant_combine",
    "moe_flex_dispatcher_backend",
    "moe_grouped_gemm",
    "moe_pad_experts_for_cuda_graph_inference",
    "moe_permute_fusion",
    "moe_router_fusion",
    "moe_router_load_balancing_type",
    "moe_shared_expert_overlap",
    "moe_token_dispatcher_type",
    "persist_layer_norm",
    "transformer_impl",
    "use_fused_weighted_squared_relu",
    "use_mamba_mem_eff_path",
)
# Of Megatron's settings: memory, transport, and whatever acts only in the backward pass.
MEGATRON_INERT = (
    "*hybridep_*",
    "cross_entropy_*",
    "deallocate_pipeline_outputs",
    "fine_grained_activation_offloading",
    "gradient_accumulation_fusion",
    "moe_aux_loss_coeff",
    "moe_deepep_num_sms",
    "moe_per_layer_logging",
    "moe_router_bias_update_rate",
    "moe_z_loss_coeff",
    "mtp_*",
    "offload_modules",
    "recompute_*",
)
EVEN_STAGES = "a pipeline of one chunk for each stage stands in for"
TEXT = "the model's own tokenizer and chat template stand in for"
MERGED = "A run computes with merged weights on both sides."


def long_dtype(setting: Setting) -> Setting:
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    return replace(setting, value=names.get(str(setting.value), setting.value))


def megatron_layout(
    draft: Draft, role: Role, section: KeyReader, sequence: Setting, etp: int | None = None
) -> None:
    """`etp` is that size's default. Megatron's own is TP's size."""
    for name, short in MEGATRON_LAYOUT.items():
        size = section.take(name, etp if short == "etp" else 1)
        draft.settings[f"{role}.layout.{short}"] = size
        if size.value is not None:
            draft.put(f"{role}.layout.{short}", size)
    if role == "training":
        draft.put("training.layout.cp", section.take("context_parallel_size", 1))
    # Megatron's sequence parallelism splits over TP ranks, and with one of them does nothing.
    split = draft.final(f"{role}.layout.tp") != 1
    draft.put(f"{role}.layout.sequence_parallel", replace(sequence, value=sequence.value and split))


def fsdp_size(draft: Draft, name: str, size: Setting, *, stock: bool = False) -> None:
    """Unless the `stock` stack can split so, a run of it does not: it differs on one rank too."""
    if stock or size.value == 1 or draft.final("training.stack") == "invariant":
        draft.put(f"training.layout.{name}", size)
    else:
        draft.settings[f"training.layout.{name}"] = size
        draft.stand_in("the stock stack scores on one rank, in place of", {size.key: size})


def model_changes(draft: Draft, section: KeyReader) -> None:
    """A section of changes to config.json."""
    section.skip(["*_token_id", "output_router_logits", "router_aux_loss_coef", "use_cache"])
    lengths = section.given(["max_position_embeddings"])
    draft.stand_in("the model's own context length stands in for", lengths)
    for setting in section.unread().values():
        draft.unsupported(setting, "a change to config.json, only a model folder that has it")


def adapters(
    draft: Draft, rank: Setting, alpha: Setting, targets: Setting, others: dict[str, Setting]
) -> None:
    """`others` change which modules are adapted, or their first values."""
    for name, setting in ("rank", rank), ("alpha", alpha), ("targets", targets):
        draft.put(f"lora.{name}", setting)
    given = {name: it for name, it in others.items() if it.value}
    draft.stand_in("new adapters on every target stand in for", given)


def megatron_adapters(draft: Draft, switch: Setting) -> None:
    problem = (
        "certify's Megatron engine has no adapters. A run certifies the arithmetic of merged "
        "weights, and the job matches it only if its trainer computes with them too."
    )
    draft.add("caution", switch, problem, "Train the adapters on FSDP, or train every weight.")
    draft.notes.append(f"a model without adapters stands in for the merged one of {switch.key}")


def adapter_dropout(draft: Draft, dropout: Setting) -> None:
    if dropout.value:
        problem = "The adapters' dropout acts in training alone."
        fix = draft.recipe.fix(dropout.key, 0)
        draft.add("reason", dropout, problem, fix, "PEFT's and NeMo RL's LoRA layers")
        draft.stand_in("a run goes without", {dropout.key: dropout})
