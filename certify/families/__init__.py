"""The model families: each reads its config.json into a `ModelSpec`, and has its presets."""

import json
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from certify.core.errors import UsageError
from certify.core.spec import ModelSpec
from certify.families.base import Family
from certify.families.unknown import OwnCode, Unknown

# By `model_type`.
FAMILIES = {
    "llama": "certify.families.llama:Llama",
    "mistral": "certify.families.mistral:Mistral",
    "mixtral": "certify.families.mixtral:Mixtral",
    "qwen2": "certify.families.qwen2:Qwen2",
    "qwen3": "certify.families.qwen3:Qwen3",
    "qwen3_moe": "certify.families.qwen3_moe:Qwen3Moe",
    "glm4_moe": "certify.families.glm4_moe:Glm4Moe",
    "qwen3_5_text": "certify.families.qwen3_5:Qwen35",
    "qwen3_5_moe_text": "certify.families.qwen3_5:Qwen35Moe",
    "deepseek_v3": "certify.families.deepseek_v3:DeepseekV3",
    "gpt_oss": "certify.families.gpt_oss:GptOss",
    "gemma3_text": "certify.families.gemma3:Gemma3",
    "granitemoe": "certify.families.granitemoe:GraniteMoe",
    "nemotron_h": "certify.families.nemotron_h:NemotronH",
}
_WRAPPERS = "gemma3", "qwen3_5", "qwen3_5_moe"


def read_spec(name: str, config: Mapping[str, Any], own_code: bool = False) -> ModelSpec:
    kind = config.get("model_type")
    family = OwnCode if own_code else _family(kind) if kind in FAMILIES else Unknown
    try:
        return family.model_validate(config).spec()
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise UsageError(
            f"The config.json of {name} is not valid: {where}: {problem['msg']}."
        ) from None


def wraps_a_family(model_type: str) -> bool:
    """Whether it is a multimodal model that, on text, is its language model and nothing more."""
    return model_type in _WRAPPERS


def likely_spec(name: str) -> ModelSpec | None:
    """For a model whose config is not at hand: a preset of the family that its name suggests."""
    for family in map(_family, FAMILIES):
        for word, preset in family.like.items():
            if word in name.lower():
                return read_spec(preset, family.presets[preset])
    return None


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Models that need no download, each as the contents of a config.json. The tiny ones first."""
    found = {name: it for kind in FAMILIES for name, it in _family(kind).presets.items()}
    return dict(sorted(found.items(), key=lambda entry: not entry[0].startswith("tiny")))


def with_floats(config: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(config), object_hook=_floats)


def _floats(entry: dict[str, Any]) -> Any:
    """Transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _family(kind: str) -> type[Family]:
    return resolve_name(FAMILIES[kind])
