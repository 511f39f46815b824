"""TRL's model: its processes, its dtype and its adapters."""

import math
import os
from dataclasses import replace
from pathlib import Path

from certify.config.tree import Tree, read_file
from certify.core.errors import UsageError
from certify.core.resolved import DEFAULT, Setting
from certify.core.wording import shown
from certify.frameworks.common.draft import BATCHED, Draft
from certify.frameworks.common.recipe import KeyReader, Recipe
from certify.frameworks.common.training import (
    adapter_dropout,
    adapters,
    fsdp_size,
    long_dtype,
    model_changes,
)

TRL = "TRL 1.20"
# What matters of the Accelerate configs that TRL ships.
LAUNCHERS: dict[str, Tree] = {
    "single_gpu": {},
    "multi_gpu": {"num_processes": 8},
    **{
        f"fsdp{n}": {
            "num_processes": 8,
            "distributed_type": "FSDP",
            "fsdp_config": {"fsdp_version": n},
        }
        for n in (1, 2)
    },
    **{f"zero{n}": {"num_processes": 8, "distributed_type": "DEEPSPEED"} for n in (1, 2, 3)},
}
REFUSED = {
    "cast_lm_head_to_fp32": "an output layer in float32",
    "load_in_4bit": "quantised weights",
    "load_in_8bit": "quantised weights",
}
# What changes the trainer's layers, and not generation's.
ONE_SIDED = {
    "neftune_noise_alpha": "NEFTune adds noise to the embeddings in training alone.",
    "torch_compile": "torch.compile fuses the trainer's operators, and rounds them otherwise.",
    "use_liger_kernel": "Liger's kernels replace the trainer's layers, and not generation's.",
}
PEFT_TARGETS = ["q_proj", "v_proj"]  # Its default for the usual families.


def read_trainer(draft: Draft, keys: KeyReader) -> dict[str, Setting]:
    """Return the model's options, which `generate` shares."""
    draft.put("training.stack", Setting("stock", "training.stack"))
    _processes(draft, keys)
    loading = keys.inner("model_init_kwargs")
    options = keys.given(["attn_implementation"])
    options |= loading.given(["attn_implementation", "experts_implementation"])
    draft.options("training", options, kernels=True)
    for revision in keys.take("model_revision", "main"), loading.take("revision", "main"):
        if revision.value != "main":
            draft.unsupported(revision, "a revision, only a model folder that has it")
    _dtype(draft, keys, loading)
    loading.skip(["device_map", "low_cpu_mem_usage", "token", "trust_remote_code"])
    model_changes(draft, loading)
    for name, what in REFUSED.items():
        draft.require_off(keys.flag(name), what)
    for name, setting in keys.given(ONE_SIDED).items():
        if setting.value:
            draft.obstacle(setting, ONE_SIDED[name], draft.recipe.fix(setting.key), TRL)
    draft.stand_in(BATCHED, keys.given(["pad_to_multiple_of", "per_device_train_batch_size"]))
    draft.stand_in("a run goes without", {k: v for k, v in keys.given(["tf32"]).items() if v.value})
    keys.skip(["disable_dropout"])
    if keys.flag("use_peft").value:
        _lora(draft, keys)
    return options


def _processes(draft: Draft, keys: KeyReader) -> None:
    """Sharding moves weights and changes no arithmetic, so FSDP stands for every kind."""
    launcher = _launcher(draft, keys)
    sizes = keys.inner("parallelism_config"), launcher.inner("parallelism_config")
    counts = keys.given(["num_processes"]) or launcher.given(["num_processes"])
    counts |= keys.given(["vllm_tensor_parallel_size", "nproc_per_node"])
    several = [it for it in counts.values() if it.value != 1]
    kinds = keys.given(["fsdp", "deepspeed", "use_fsdp", "use_deepspeed", "multi_gpu"])
    several += [it for it in kinds.values() if it.value]
    layout: dict[str, Setting] = {}
    for name, short in ("tp_size", "tp"), ("cp_size", "cp"), ("sp_size", "cp"):
        for size in (sizes[0].take(name, 1), sizes[1].take(f"parallelism_config_{name}", 1)):
            if size.value != 1:
                layout.setdefault(short, size)
    several += layout.values()
    engine, place = ("fsdp", several[0].place) if several else ("transformers", DEFAULT)
    draft.put("training.engine", Setting(engine, "training.engine", place))
    if several:
        draft.notes.append("FSDP2 stands in for the job's own way to spread its weights")
    if "tp" in layout:
        fsdp_size(draft, "tp", layout["tp"], stock=not keys.flag("use_peft").value)
    if "cp" in layout:
        fsdp_size(draft, "cp", layout["cp"])
    _sharding(draft, keys, launcher)
    for owner in keys, launcher:
        if (precision := owner.take("mixed_precision")).value == "fp8":
            draft.unsupported(precision, "FP8 for the whole model", "bf16")


def _sharding(draft: Draft, keys: KeyReader, launcher: KeyReader) -> None:
    kind, version = (
        launcher.take("distributed_type"),
        launcher.inner("fsdp_config").take("fsdp_version"),
    )
    others = [it for it in keys.given(["deepspeed", "use_deepspeed"]).values() if it.value]
    if kind.value == "DEEPSPEED" or (kind.value == "FSDP" and version.value == 1):
        others.append(kind if kind.value == "DEEPSPEED" else version)
    for setting in others:
        problem = "certify's GRPOTrainer covers DDP and FSDP2, and neither DeepSpeed nor FSDP1."
        fix = "Launch with an Accelerate config that has distributed_type FSDP and fsdp_version 2."
        draft.add("reason", setting, problem, fix, TRL)


def _launcher(draft: Draft, keys: KeyReader) -> KeyReader:
    """Accelerate's config. TRL ships some by name."""
    recipe = Recipe([], {}, {})
    for setting in keys.given(["accelerate_config", "config_file"]).values():
        if os.path.isfile(path := Path(str(setting.value))):
            recipe = Recipe([path], *read_file(path))
            draft.recipe.files.append(path)
        elif (tree := LAUNCHERS.get(str(setting.value))) is not None:
            recipe = Recipe([], tree, {(): setting.place})
        else:
            raise UsageError(
                f"{setting.place}: {setting.key}={shown(setting.value)} is no file. Name one, or "
                f"one of {', '.join(LAUNCHERS)}."
            )
    return recipe.root()


def _dtype(draft: Draft, keys: KeyReader, loading: KeyReader) -> None:
    """Autocast decides, and is BF16 unless it is turned off."""
    given = keys.given(["torch_dtype", "dtype"]) | {
        f"loading.{name}": it for name, it in loading.given(["torch_dtype", "dtype"]).items()
    }
    weights = long_dtype([keys.take("dtype", "float32"), *given.values()][-1])
    half = keys.flag("fp16")
    usual = keys.flag("bf16", not half.value)
    dtype = replace(usual, value="bfloat16" if usual.value else weights.value)
    dtype = replace(half, value="float16") if half.value else dtype
    if dtype.value == "auto":
        draft.unsupported(weights, "a dtype that only the checkpoint knows", "bfloat16")
        dtype = replace(dtype, value="bfloat16")
    draft.settings["training.dtype"] = dtype
    if weights.value not in (dtype.value, "auto"):
        draft.stand_in(
            f"weights in {dtype.value} stand in for autocast over", {weights.key: weights}
        )


def _lora(draft: Draft, keys: KeyReader) -> None:
    rank, alpha = keys.size("lora_r", 16), keys.take("lora_alpha", 32)
    if keys.flag("use_rslora").value and isinstance(alpha.value, int | float) and rank.value > 0:
        alpha = replace(alpha, value=alpha.value * math.sqrt(rank.value))
    targets = keys.take("lora_target_modules", PEFT_TARGETS)
    if targets.value == ["all-linear"]:
        targets = replace(targets, value="all-linear")
    others = keys.given(["lora_modules_to_save", "lora_target_parameters"])
    adapters(draft, rank, alpha, targets, others)
    if not keys.flag("disable_dropout").value:
        adapter_dropout(draft, keys.take("lora_dropout", 0.05))
    draft.require_off(keys.flag("use_dora"), "DoRA")
