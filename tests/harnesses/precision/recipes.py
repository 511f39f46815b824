"""Small precision files, and the audit in a form that is short to compare."""

import yaml

from certify.commands.run.audit import QUANTISED

MXFP8 = {"fp8_quantization_recipe": "mxfp8", "override_nonquantized_autocast": True}
STORED = MXFP8 | {"fp8_param": True}


def config(training, evaluation=None):
    parts = {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": training}
    return parts if evaluation is None else parts | {"evaluation_recipe": evaluation}


def matcher(pattern, config, enabled=True):
    return {"type": "glob", "pattern": pattern, "config": config, "enabled": enabled}


def write_recipe(folder, configs, matchers):
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({"configs": configs, "matchers": matchers}, sort_keys=False))
    return path


def by_pattern(folder, patterns):
    """A file with one config and one matcher for each pattern."""
    names = {pattern: f"rule{index}" for index, pattern in enumerate(patterns)}
    configs = {names[pattern]: each for pattern, each in patterns.items()}
    return write_recipe(folder, configs, {name: matcher(it, name) for it, name in names.items()})


def formats(report):
    """The audit as {(module, layers): (generation's "stores/computes", training's)}."""
    return {
        (group.module, group.layers): tuple(
            f"{side.stores}/{side.computes}" for side in (group.generation, group.training)
        )
        for group in report.precision.modules
    }


def quantised(report):
    return {key: it for key, it in formats(report).items() if QUANTISED.search("".join(it))}


def experts(layers, generation="mxfp8/mxfp8", training="mxfp8/mxfp8"):
    return {(f"mlp.experts.linear_fc{n}", layers): (generation, training) for n in (1, 2)}
