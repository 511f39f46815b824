from types import SimpleNamespace

import torch

from harnesses.megatron.experts import _operand, pack
from harnesses.megatron.reuse import reused, reusing


def make_experts():
    def mlp():
        linears = {name: torch.nn.Linear(3, 2) for name in ("linear_fc1", "linear_fc2")}
        return torch.nn.ModuleDict(linears)

    experts = torch.nn.Module()
    experts.local_experts = torch.nn.ModuleList(mlp() for _ in range(3))
    return experts


def test_a_result_is_kept_for_one_job_and_one_tensor():
    make = reused(lambda tensor: SimpleNamespace(of=tensor))
    first, equal = torch.zeros(2), torch.zeros(2)
    with reusing():
        kept = make(first)
        assert make(first) is kept
        assert make(equal).of is equal
    assert make(first) is not make(first)
    with reusing():
        assert make(first) is not kept


def test_packed_experts_are_kept_and_follow_a_move_between_jobs():
    pack(experts := make_experts())
    with reusing():
        assert _operand(experts, "linear_fc1") is _operand(experts, "linear_fc1")
    experts.local_experts[1].linear_fc1.weight.data = torch.ones(2, 3)
    with reusing():
        copy = _operand(experts, "linear_fc1")
        assert copy[1].eq(1).all()
        assert _operand(experts, "linear_fc1") is not copy
