"""An update is only real if every rank's shard gets the gradient of the whole loss."""

import pytest
import torch

from certify.inputs.model import resolve_model
from certify.protocol import Job, Request, Schedule, Setup
from harnesses.megatron import MegatronHarness
from harnesses.transformers import TransformersHarness
from tests.harnesses.megatron.forked import layout, on_ranks, small_config

slow = pytest.mark.slow
SP = {"tp": 2, "sequence_parallel": True}
ADVANTAGES = [1.0, -0.5, 2.0]
REQUESTS = [
    Request(id, tuple(range(id + 3, 9 * id + 12)), 4, (7 + id, 500, 999 - id, 3)) for id in range(3)
]


def loaded(kind, config, role, *rank):
    harness = kind(Setup(config, role, resolve_model(config.model), *rank), lambda tokens: None)
    harness.load()
    return harness


def replace_weights_with_gradients(harness):
    """From ordinary autograd on one rank. At a ratio of 1, the clipped loss has this gradient."""
    for request, advantage in zip(REQUESTS, ADVANTAGES, strict=True):
        tokens = torch.tensor(request.sequence)
        logits = harness.network(tokens[None], use_cache=False).logits[0, -5:-1]
        loss = torch.nn.functional.cross_entropy(logits.float(), tokens[-4:], reduction="sum")
        (loss * advantage / 12).backward()
    for parameter in harness.network.parameters():
        parameter.data.copy_(parameter.grad)


def compare_gradients(rank, config, plain, padding):
    expected = loaded(TransformersHarness, plain, "generation")
    old = expected.score(Job(REQUESTS, config.sampling, Schedule(1))).completions
    replace_weights_with_gradients(expected)
    harness = loaded(MegatronHarness, config, "training", rank)
    job = Job(REQUESTS, config.sampling, Schedule(2, gradients=True, padding=padding))
    harness.update(job, ADVANTAGES, old)
    for parameter in harness.network.parameters():
        parameter.data.copy_(parameter.main_grad)
    moved = 0
    for name in sorted(harness.weight_names()):
        found, wanted = harness.read_weight(name).float(), expected.read_weight(name).float()
        error, size = float((found - wanted).norm()), float(wanted.norm())
        assert error <= 0.05 * size, name
        moved += size > 0
    assert moved > len(harness.weight_names()) / 2


@pytest.mark.parametrize(
    ("model", "sizes", "padding"),
    [
        ("tiny-dense", SP | {"pp": 2}, "packed"),
        ("tiny-moe", {"tp": 2, "ep": 2}, "right"),
        ("tiny-moe", SP | {"etp": 2}, "right"),
        ("tiny-hybrid", {"cp": 2}, "packed"),
        pytest.param("tiny-dense", SP | {"cp": 3}, "right", marks=slow),
        pytest.param("tiny-moe", {"cp": 2, "ep": 2}, "packed", marks=slow),
        pytest.param("tiny-dense", {"tp": 8}, "right", marks=slow),
        pytest.param("tiny-moe", {"ep": 2, "pp": 2}, "packed", marks=slow),
        pytest.param("tiny-moe", {"ep": 2, "etp": 2}, "right", marks=slow),
        pytest.param("tiny-moe", {"tp": 2, "dp": 2}, "right", marks=slow),
    ],
    ids=str,
)
def test_gradients_match_those_of_one_rank(tmp_path, model, sizes, padding):
    whole = ["training.options.use_distributed_optimizer=false", "training.options.clip_grad=0"]
    layers = 3 if model == "tiny-hybrid" else sizes.get("pp", 1)
    others = "generation.engine=transformers", f"model.layers={layers}", *whole
    config = small_config(*layout("training", **sizes), *others, model=model)
    # The same slices of K, so that no rounding flips an expert.
    plain = small_config(*layout("training", tp=sizes.get("tp", 1)), *others, model=model)
    on_ranks(tmp_path, config.training.layout.ranks, compare_gradients, config, plain, padding)
