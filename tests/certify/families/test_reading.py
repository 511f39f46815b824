"""A family reads a config.json as Transformers does, without importing it."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from certify.core.errors import UsageError
from certify.core.spec import MLP, MoE
from certify.families import FAMILIES, presets
from certify.protocol import Model
from harnesses.models.architecture import spec_of

YARN = {"factor": 2.0, "original_max_position_embeddings": 4096}
CONFIGS = {
    **presets(),
    **{f"the defaults of {kind}": {"model_type": kind} for kind in FAMILIES},
    "an older RoPE": presets()["tiny-dense"] | {"rope_scaling": {"type": "yarn", **YARN}},
    "a window": presets()["tiny-dense"] | {"use_sliding_window": True, "max_window_layers": 2},
    "older Mamba keys": presets()["tiny-hybrid"] | {"mamba_n_groups": 2, "mamba_d_conv": 3},
}


def read(config):
    return Model("it", config, None, 0).spec


@pytest.mark.parametrize("name", CONFIGS)
def test_a_file_reads_as_the_config_that_transformers_makes_of_it_and_saves(name):
    theirs = AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[name])))
    assert read(CONFIGS[name]) == spec_of(theirs) == read(json.loads(theirs.to_json_string()))


def test_dense_layers_stand_between_sparse_ones():
    spec = read(presets()["tiny-moe"] | {"decoder_sparse_step": 2, "mlp_only_layers": [3]})
    assert [type(mlp) for _, mlp in spec.layers] == [MLP, MoE, MLP, MLP]


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        ("tiny-dense", "num_attention_heads", 0),
        ("tiny-dense", "hidden_size", "192"),
        ("tiny-dense", "num_hidden_layers", 10**9),
        ("tiny-moe", "decoder_sparse_step", 0),
        ("tiny-hybrid", "hybrid_override_pattern", "M*X"),
    ],
)
def test_a_bad_value_is_named(preset, key, value):
    with pytest.raises(UsageError, match=f"config.json of it is not valid: {key}"):
        read(presets()[preset] | {key: value})


def test_no_code_outside_the_families_asks_which_one_it_has():
    root = Path(__file__).parents[3]
    asking = re.compile(rf"""model_type\W* (==|in|!=)|["']({"|".join(FAMILIES)})["']""")
    found = [
        f"{path.relative_to(root)}: {line.strip()}"
        for package in ("certify", "harnesses")
        for path in (root / package).rglob("*.py")
        if path.parent.name != "families"
        for line in path.read_text().splitlines()
        if asking.search(line)
    ]
    assert found == []
