"""Recipes that inherit from base.yaml, and `check` on them."""

import json
from pathlib import Path

from certify.families import presets
from tests.certify.samples import certify

BASE = Path(__file__).with_name("base.yaml")
TRAINING = "policy.megatron_cfg"
GENERATION = "policy.generation.mcore_generation_config"
VLLM = "policy.generation.vllm_cfg"
ZERO = f"{TRAINING}.zero_train_gen_mismatch=true"
DEDICATED = "policy.generation.colocated.enabled=false"
ON_VLLM = "policy.generation.backend=vllm"
OUR_KERNELS = ["generation.stack=invariant", "training.stack=invariant"]
KINDS = ("reasons", "ignored", "unsupported", "cautions")


def child(folder, text="", name="recipe.yaml", parent=BASE):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"defaults: {parent}\n{text}")
    return path


def model_folder(folder, preset="tiny-dense", generation_config=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(presets()[preset] | changes))
    if generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return [f"model.name={folder}", "model.weights=synthetic"]


def check(capsys, recipe, *overrides):
    code, out, _ = certify(capsys, "check", recipe, *overrides, "--json")
    return code, json.loads(out)


def keys(document, *kinds):
    return [finding["key"] for kind in kinds for finding in document[kind]]
