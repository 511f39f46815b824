"""The manual's table of families, engines and stacks says what the engines' own checks say."""

import re
from pathlib import Path

import pytest

from certify.core.errors import UsageError
from certify.families import FAMILIES, presets
from certify.loading import load_config
from certify.protocol import Model, Rank, Setup
from harnesses.limits import ENGINES

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
TABLE = re.search(r"^\| Family .*?\n\n", MANUAL, re.M | re.S)[0].strip().splitlines()
HEAD, _, *ROWS = ([cell.strip() for cell in line.strip("|").split("|")] for line in TABLE)
VARIANTS = {
    "with a window": {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1},
    "without a window": {"sliding_window": None},
    "with latent experts": {"moe_latent_size": 64},
}


def stacks(engine, config):
    limits, role = ENGINES[engine], "training" if engine in ("fsdp", "megatron") else "generation"
    for stack in "invariant", "native", "stock":
        run = load_config(None, [f"{role}.engine={engine}", f"{role}.stack={stack}"])
        setup = Setup(run, role, Model("it", config, None, 0), Rank())
        try:
            limits.checks["model"](setup)
        except UsageError:
            continue
        if stack in limits.capabilities(setup).stacks:
            yield stack


def names(cell):
    return re.findall(r"`(.+?)`", cell)


def test_it_has_every_family_and_engine():
    assert {kind for row in ROWS for kind in names(row[0])} >= set(FAMILIES)
    assert {name.lower() for name in HEAD[2:]} == set(ENGINES) - {"server"}
    assert sorted(name for row in ROWS for name in names(row[1])) == sorted(presets())


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_a_row_lists_the_stacks_that_each_engine_takes(row):
    keys = next((it for words, it in VARIANTS.items() if words in row[0]), {})
    configs = [{"model_type": kind} | keys for kind in names(row[0])]
    for config in *configs, *map(presets().get, names(row[1])):
        assert config["model_type"] in names(row[0])
        found = [stacks(engine.lower(), config) for engine in HEAD[2:]]
        assert row[2:] == [", ".join(it) or "none" for it in found], config
