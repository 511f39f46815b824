"""What a harness really holds under a recipe."""

from dataclasses import replace

import pytest
import torch

from certify.core.errors import UsageError
from certify.inputs.model import resolve_model
from certify.loading import load_config
from certify.precision.modules import linear_modules
from certify.protocol import Fp8, Job, Request, Schedule, Setup
from harnesses.precision.reference import by_definition
from harnesses.precision.storage import storage_of
from harnesses.transformers import TransformersHarness
from harnesses.transformers.reference import Reference
from tests.harnesses.kernels.checks import assert_same_bits

FC1, FC2 = (f"decoder.layers.1.mlp.experts.linear_fc{n}" for n in (1, 2))


def loaded(modules, **shape):
    config = load_config(None, ["model.name=tiny-moe", "model.layers=2", "device=cpu"])
    model = resolve_model(config.model)
    model = replace(model, config=model.config | shape, mxfp8={"generation": modules})
    harness = TransformersHarness(Setup(config, "generation", model), lambda _: None)
    harness.load()
    return harness


def test_a_refit_requantises_in_place_and_a_second_one_changes_no_byte():
    harness = loaded({FC1: "mxfp8", FC2: "bf16"})
    experts = harness.network.model.layers[1].mlp.experts
    stored = storage_of(experts.gate_up_proj)
    assert experts.gate_up_proj.untyped_storage().nbytes() == 2  # No BF16 copy is left.
    names = [f"model.layers.1.mlp.experts.3.{part}_proj.weight" for part in ("up", "down")]
    generator = torch.Generator().manual_seed(0)
    up, down = (
        torch.randn(harness.read_weight(name).shape, generator=generator).bfloat16()
        for name in names
    )

    def refit(*tensors):
        for name, tensor in zip(names, tensors, strict=False):
            harness.write_weight(name, tensor)
        return torch.cat([stored.data.view(torch.uint8).flatten(), stored.scale.flatten()])

    before, first, second = refit(), refit(up, down), refit(up, down)
    assert not torch.equal(before, first) and torch.equal(first, second)
    assert_same_bits(stored.read()[3, 128:], by_definition(up))
    assert_same_bits(harness.read_weight(names[0]), by_definition(up))
    assert_same_bits(harness.read_weight(names[1]), down)


@pytest.mark.parametrize("model", ["tiny-moe", "tiny-hybrid"])
def test_the_accuracy_checks_stock_model_rounds_each_module_of_the_recipe(model):
    config = load_config(None, [f"model.name={model}", "model.layers=2", "device=cpu"])
    plain = resolve_model(config.model)
    job = Job([Request(0, (1, 2, 3), 2, forced=(4, 5))], config.sampling, Schedule(1))

    def digest(path, dtype="bf16"):
        model = replace(plain, fp8={"training": Fp8("mxfp8", {path: "mxfp8"}, [])})
        return Reference(config, model, lambda _: None).score(job, dtype)[0].digests[0]

    paths = [None, *linear_modules(plain)[0], *linear_modules(plain)[1][-4:]]
    assert len(set(map(digest, paths))) == len(paths)
    assert digest(FC1, "fp32") == digest(None, "fp32")


def test_a_width_that_is_no_whole_number_of_blocks_is_refused():
    with pytest.raises(UsageError, match="linear_fc2 has K=48 on a rank"):
        loaded({FC2: "mxfp8"}, moe_intermediate_size=48)
