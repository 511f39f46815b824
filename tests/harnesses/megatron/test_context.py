"""Context parallelism has the bits of one rank, in certify's passes and in a job's own."""

from itertools import pairwise

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

from harnesses.megatron import make_invariant
from tests.faults.catalogue import BOTH, kernel
from tests.harnesses.megatron import jobs
from tests.harnesses.megatron.forked import assert_certified, layout, on_ranks, run_forked

slow = pytest.mark.slow
SP = {"tp": 2, "sequence_parallel": True}
ONE_RANK = "generation.engine=transformers"


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("tiny-hybrid", {"cp": 2}),
        pytest.param("tiny-dense", {"cp": 3}, marks=slow),  # It does not divide the heads.
        pytest.param("tiny-dense", {"cp": 2, "pp": 2}, marks=slow),
        pytest.param("tiny-moe", SP | {"cp": 2, "ep": 2}, marks=slow),
    ],
    ids=str,
)
def test_padded_and_packed_scoring_certify(tmp_path, model, sizes):
    settings = ONE_RANK, "accuracy=true", *layout("training", **sizes)
    report = run_forked(tmp_path / "run", *settings, model=model)
    assert_certified(report)
    assert {it.operator for it in report.operator_accuracy} >= {"attention", "rms_norm", "linear"}


@slow
@pytest.mark.parametrize("fault", ["norm_with_a_large_epsilon", "attention_with_a_larger_scale"])
def test_a_fault_is_named_across_the_ranks(tmp_path, fault):
    operator = {"norm": "rms_norm"}.get(first := fault.split("_")[0], first)
    settings = ONE_RANK, "training.layout.cp=2", "model.layers=1", "explain=true"
    report = run_forked(tmp_path / "a", *settings, *kernel(["training"], operator, fault))
    assert (report.divergence.layer, report.divergence.operator) == (0, operator)
    report = run_forked(tmp_path / "b", *settings, "accuracy=true", *kernel(BOTH, operator, fault))
    assert [it.operator for it in report.operator_accuracy if it.excess > 1] == [operator]


def own_rows(rank, bounds):
    """As Transformer Engine deals each sequence's four chunks to two ranks."""
    chunks = (torch.arange(*it).view(4, -1) for it in pairwise(bounds))
    return torch.cat([it[[rank, 3 - rank]].flatten() for it in chunks])


def packing(bounds):
    offsets = torch.tensor(bounds, dtype=torch.int32)
    return {"packed_seq_params": PackedSeqParams("thd", offsets, offsets)}


def expected_logits(rank, file):
    with jobs.megatron(rank):
        make_invariant(model := jobs.mamba(**jobs.BF16), jobs.HYBRID)
        packed = jobs.logits(model, jobs.TOKENS[:1], **packing([0, 4, 16]))
        torch.save((jobs.logits(model).detach(), packed.detach()), file)


def split_logits(rank, file):
    padded, packed = torch.load(file)
    with jobs.megatron(rank, context_parallel_size=2):
        assert parallel_state.get_context_parallel_rank() == rank.index
        make_invariant(model := jobs.mamba(context_parallel_size=2, **jobs.BF16), jobs.HYBRID)
        own = own_rows(rank.index, [0, 16])
        future = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)[:, :, own]
        found = jobs.logits(model, jobs.TOKENS[:, own], future)
        assert torch.equal(found.view(torch.int16), padded[:, own].view(torch.int16))
        with pytest.raises(ValueError, match="hides earlier tokens"):
            jobs.logits(model, jobs.TOKENS[:, own], future | (torch.arange(16) == 0))

        own = own_rows(rank.index, [0, 4, 16])
        found = jobs.logits(model, jobs.TOKENS[:1, own], **packing([0, 4, 16]))
        assert torch.equal(found.view(torch.int16), packed[:, own].view(torch.int16))
        for bounds, message in ([0, 2, 8], "whole sequences"), ([0, 6, 16], "4 equal chunks"):
            with pytest.raises(ValueError, match=message):
                jobs.logits(model, jobs.TOKENS[:1, own], **packing(bounds))


def test_a_jobs_own_slices_have_the_logits_of_one_rank(tmp_path):
    for count, function in (1, expected_logits), (2, split_logits):
        (folder := tmp_path / str(count)).mkdir()
        on_ranks(folder, count, function, tmp_path / "logits.pt")
