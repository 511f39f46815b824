"""Every shard gets the gradient of the whole loss, and takes new weights in the right place."""

import pytest
import torch

from certify.protocol import Job, Schedule
from harnesses.fsdp import FsdpHarness, sharding
from harnesses.models.synthetic import synthetic_tensor
from harnesses.transformers import TransformersHarness
from harnesses.transformers.tensors import fill_shard
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.megatron.forked import layout, on_ranks, small_config
from tests.harnesses.megatron.test_gradients import ADVANTAGES, REQUESTS, loaded

slow = pytest.mark.slow


def with_trained_adapters(harness):
    for name, parameter in harness.network.named_parameters():
        if ".lora_B." in name:
            fill_shard(parameter, synthetic_tensor(0, name, parameter.shape, harness.device) / 16)
    return harness


def compare(rank, config, plain, padding):
    """The reference is ordinary autograd through stock Transformers, and PEFT's own layers."""
    expected = with_trained_adapters(loaded(TransformersHarness, plain, "training"))
    for request, advantage in zip(REQUESTS, ADVANTAGES, strict=True):
        tokens = torch.tensor(request.sequence)
        logits = expected.network(tokens[None], use_cache=False).logits[0, -5:-1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[-4:], reduction="sum")
        (loss * advantage / 12).backward()
    harness = with_trained_adapters(loaded(FsdpHarness, config, "training", rank))
    job = Job(REQUESTS, config.sampling, Schedule(2, gradients=True, padding=padding))
    harness._step = lambda: sharding.join_gradients(harness.network, harness.meshes.tp)
    harness.update(job, ADVANTAGES, harness.score(job).completions)
    wanted, moved = dict(expected.network.named_parameters()), []
    for name, parameter in harness.network.named_parameters():
        assert (parameter.grad is None) == (wanted[name].grad is None), name
        if parameter.grad is not None:
            error, size = (
                (parameter.grad.full_tensor() - wanted[name].grad).norm(),
                wanted[name].grad.norm(),
            )
            assert error <= 1e-3 * size, name
            moved.append(size > 0)
    assert sum(moved) > len(moved) / 2

    assert harness.reload() is None is expected.reload()
    assert sorted(harness.weight_names()) == sorted(expected.weight_names())
    for name in sorted(harness.weight_names()):
        assert_same_bits(harness.read_weight(name), expected.read_weight(name))


@pytest.mark.parametrize(
    ("model", "sizes", "lora", "padding"),
    [
        ("tiny-moe", {"tp": 2}, True, "left"),
        ("tiny-hybrid", {"cp": 2}, False, "packed"),
        ("tiny-moe", {"dp": 3}, False, "right"),
        pytest.param("tiny-dense", {"tp": 2, "cp": 2}, False, "left", marks=slow),
        pytest.param("tiny-dense", {"tp": 2, "dp": 2}, True, "packed", marks=slow),
        pytest.param("tiny-hybrid", {"cp": 3}, False, "right", marks=slow),
    ],
    ids=str,
)
def test_gradients_and_writes_match_those_of_one_rank(tmp_path, model, sizes, lora, padding):
    compare_with_one_rank(tmp_path, model, 3 if model == "tiny-hybrid" else 1, sizes, lora, padding)


def compare_with_one_rank(tmp_path, model, layers, sizes, lora, padding):
    common = ["generation.engine=transformers", "precision.dtype=fp32", *["lora.rank=4"] * lora]
    common.append(f"model.layers={layers}")
    config = small_config(
        *common, "training.engine=fsdp", *layout("training", **sizes), model=model
    )
    plain = small_config(
        *common, "training.engine=transformers", "training.stack=stock", model=model
    )
    on_ranks(tmp_path, config.training.layout.ranks, compare, config, plain, padding)
