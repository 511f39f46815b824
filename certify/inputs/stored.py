"""From a checkpoint's config.json to that of the model that runs: text alone, and unquantised."""

from pathlib import Path
from typing import Any

from certify.core.errors import UsageError
from certify.families.multimodal import text_config
from certify.protocol import Stored


def unwrap(config: dict[str, Any], path: Path) -> tuple[dict[str, Any], Stored]:
    whole = None
    if (text := text_config(config)) is not None:
        whole, config = str(config.get("model_type")), text
    if not (quantisation := config.get("quantization_config")):
        return config, Stored(multimodal=whole)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    return plain, Stored(_fp8_block(quantisation, path), whole)


def _fp8_block(quantisation: Any, path: Path) -> tuple[int, int]:
    match quantisation:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            if min(rows, columns) > 0:
                return rows, columns
    raise UsageError(
        f"{path} has a quantization_config, and of quantised checkpoints only block FP8 is read "
        "(quant_method fp8, with a weight_block_size). Set model.name to the unquantised model."
    )
