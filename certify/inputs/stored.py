"""From a checkpoint's config.json to that of the model that runs: text alone, and unquantised."""

from pathlib import Path
from typing import Any

from certify.core.errors import UsageError
from certify.families.multimodal import text_config
from certify.protocol import Stored


def unwrap(config: dict[str, Any], path: Path, synthetic: bool) -> tuple[dict[str, Any], Stored]:
    whole = None
    if (text := text_config(config)) is not None:
        whole, config = str(config.get("model_type")), text
    if not (quantisation := config.get("quantization_config")):
        return config, Stored(multimodal=whole)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    match quantisation:
        case _ if synthetic:
            return plain, Stored(multimodal=whole)
        case {"quant_method": "mxfp4"}:
            return plain, Stored(multimodal=whole, mxfp4=True)
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            if min(rows, columns) > 0:
                return plain, Stored((rows, columns), whole)
    raise UsageError(
        f"{path} has a quantization_config, and of quantised checkpoints only block FP8 (fp8, with "
        "a weight_block_size) and mxfp4 are read. Set model.name to the unquantised model."
    )
