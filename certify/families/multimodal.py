"""The text model of a multimodal checkpoint."""

from typing import Any

SHARED = "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype"
# Transformers has no causal language model for these. On text, M-RoPE is plain RoPE, and then
# each is another family.
WITH_MROPE = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}
OF_THE_WHOLE = "architectures", "vision_config", "auto_map"


def text_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """None if the checkpoint is a text model already."""
    text = None
    if isinstance(own := config.get("text_config"), dict):
        text = {key: config[key] for key in SHARED if key in config} | own
    if twin := WITH_MROPE.get(str(config.get("model_type"))):
        kept = {key: it for key, it in (text or config).items() if key not in OF_THE_WHOLE}
        ropes = {key: _plain(it) for key, it in kept.items() if "rope" in key and type(it) is dict}
        return kept | ropes | {"model_type": twin}
    return text


def _plain(rope: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in rope.items() if not key.startswith("mrope")}
    return {key: "default" if value == "mrope" else value for key, value in kept.items()}
