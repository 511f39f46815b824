"""What NeMo RL's and slime's hooks do to a Megatron model. Neither framework runs here."""

from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.module import Float16Module

from harnesses import is_invariant, kernels
from harnesses.frameworks import nemo_rl, slime
from harnesses.vllm import plugin
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.megatron import jobs
from tests.harnesses.megatron.forked import on_ranks

VOCABULARY, TEMPERATURE = 120, 0.8  # Megatron pads it to 128.
TOKENS = jobs.TOKENS % VOCABULARY
DEFAULTS = {
    "mtp_num_layers": 0,
    "moe_aux_loss_coeff": 0.01,
    "moe_router_load_balancing_type": "none",
}


def nemo_policy(folder, **generation):
    vllm = {
        "tensor_parallel_size": 2,
        "expert_parallel_size": 2,
        "logprobs_mode": "processed_logprobs",
    }
    usual = {"backend": "vllm", "temperature": TEMPERATURE, "top_p": 1.0, "top_k": None}
    return {"model_name": folder, "generation": usual | {"vllm_cfg": vllm} | generation}


def slime_arguments(folder):
    sampling = {"rollout_temperature": TEMPERATURE, "rollout_top_p": 1.0, "rollout_top_k": -1}
    layout = {"rollout_num_gpus_per_engine": 2, "sglang_ep_size": 2}
    return SimpleNamespace(hf_checkpoint=folder, certify_logprobs=True, **sampling, **layout)


def chunks():
    """As both build it: a list, in Float16Module and DDP, which overlaps its gathers."""
    layout = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    model = jobs.gpt(moe_token_dispatcher_type="alltoall", **layout, **DEFAULTS, **jobs.BF16)
    return [jobs.distribute(Float16Module(model.config, model), overlap=True)[0]]


def expected(model):
    """What generation computes from whole rows of logits."""
    logits = jobs.logits(model, TOKENS, runtime_gather_output=True)[..., :VOCABULARY].bfloat16()
    return kernels.logprobs(logits.flatten(0, 1), TOKENS.roll(-1, 1).flatten(), TEMPERATURE)


def both_hooks(rank, folder):
    with jobs.megatron(rank, tensor_model_parallel_size=2, expert_tensor_parallel_size=1):
        group, labels = parallel_state.get_tensor_model_parallel_group(), TOKENS.roll(-1, 1)
        functions = nemo_rl.prepare(model := chunks(), nemo_policy(folder))
        assert is_invariant(model)
        sampling, wanted = SimpleNamespace(temperature=TEMPERATURE), expected(model[0])
        for name, chunk in ("DistributedLogprob", []), ("ChunkedDistributedLogprob", [4]):
            logits = nemo_rl.scale(jobs.logits(model[0], TOKENS), sampling)
            assert logits.shape == (2, 16, 64)
            found = functions[name](logits, labels, 64 * rank.index, 64, *chunk, group, False)
            assert_same_bits(found.flatten(), wanted)
        found.sum().backward()
        assert model[0].module.module.output_layer.weight.main_grad.any()

        arguments, model = slime_arguments(folder), chunks()
        slime.before_log_prob(arguments, model, "actor_")
        slime.before_train_step(arguments, 0, 0, model, None, None)
        assert is_invariant(model)
        offsets = torch.tensor([0, 16, 32], dtype=torch.int32)
        packing = PackedSeqParams("thd", offsets, offsets)
        logits = model[0](TOKENS.view(1, -1), None, None, packed_seq_params=packing)[0]
        found, entropy = slime.normalise(
            arguments, logits, labels.flatten(), group, True, chunk_size=-1
        )
        assert_same_bits(found[:, 0], wanted)
        assert entropy.shape == (32,) and (entropy > 0).all()


def test_their_split_logits_give_generations_bits(tmp_path, monkeypatch):
    monkeypatch.delenv(plugin.ROW_SLICES, raising=False)
    type(jobs.MOE)(head_dim=16, max_position_embeddings=64, vocab_size=VOCABULARY).save_pretrained(
        tmp_path
    )
    on_ranks(tmp_path, 2, both_hooks, str(tmp_path))


def test_settings_that_cannot_be_bitwise_are_refused():
    with pytest.raises(ValueError, match=r"top_p=1.*logprobs_mode=processed_logprobs"):
        nemo_rl.prepare([], nemo_policy("", top_p=0.9, vllm_cfg={}))
    with pytest.raises(ValueError, match="--rollout-top-p 1"):
        slime.init(SimpleNamespace(rollout_top_p=0.9))
    with pytest.raises(ValueError, match="Add --custom-megatron-init-path"):
        slime.before_log_prob(SimpleNamespace(), [])
