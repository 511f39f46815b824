"""TRL's real trainer and real vLLM, at TRL's float32 weights, autocast and left padding."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.harnesses.frameworks import trl_job
from tests.harnesses.frameworks.trl_job import save_checkpoint, train
from tests.harnesses.vllm.forked import apart

slow = pytest.mark.slow
GAP = "sampling/sampling_logp_difference/max"  # TRL's own measure.


def steps_of(history):
    assert all({"certify/compared", "certify/mismatched"} <= entry.keys() for entry in history)
    return history[:-1]  # The last sums up the run.


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"lora": True}),
        pytest.param("qwen3_moe", {"router_aux_loss_coef": 0.01}, marks=slow),
        pytest.param("qwen3", {}, marks=slow),
        pytest.param("qwen3", {"lora": True, "beta": 0.1}, marks=slow),
        pytest.param("qwen3", {"top_p": 0.9, "top_k": 50, "beta": 0.1}, marks=slow),
    ],
    ids=str,
)
def test_three_steps_have_no_differing_bit(tmp_path, kind, settings):
    history, warnings = apart(train, save_checkpoint(tmp_path, kind), **settings)
    steps = steps_of(history)
    assert len(steps) == 3 and not warnings
    for entry in steps:
        assert entry["certify/compared"] == 8 * entry["completions/mean_length"]
        assert entry["certify/mismatched"] == entry[GAP] == 0 < entry["grad_norm"]
    if settings.get("beta"):
        assert steps[0]["kl"] == 0 < steps[2]["kl"]


@slow
def test_samples_that_serve_two_steps_are_compared_before_the_first(tmp_path):
    history, _ = apart(train, save_checkpoint(tmp_path, "qwen3"), num_iterations=2)
    assert [it["certify/compared"] > 0 for it in steps_of(history)] == [True, False, True]
    assert not any(it["certify/mismatched"] for it in history)


@slow
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_without_the_import_the_same_job_differs(tmp_path, kind):
    history, _ = apart(train, save_checkpoint(tmp_path, kind), ours=False, max_steps=1)
    assert history[0][GAP] > 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (trl_job.change_an_epsilon, "differs is rms_norm, at mlp_norm of layer 1"),
        pytest.param(trl_job.skip_the_final_norm, "first model.norm.weight", marks=slow),
        pytest.param(trl_job.drop_a_prompts_first_token, "Different token ids", marks=slow),
    ],
)
def test_a_job_that_differs_says_why(tmp_path, fault, cause):
    history, warnings = apart(train, save_checkpoint(tmp_path, "qwen3"), fault=fault)
    assert steps_of(history)[-1]["certify/mismatched"] > 0
    assert cause in warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": False}, "Set use_vllm=True"),
        ({"generation_kwargs": {"min_tokens": 4, "seed": 0}}, "Remove min_tokens from"),
        pytest.param({"bf16": False}, "vLLM computes in torch.bfloat16", marks=slow),
        pytest.param(
            {"top_k": 5, "vllm_importance_sampling_correction": False}, "top_k", marks=slow
        ),
    ],
    ids=str,
)
def test_what_cannot_be_bitwise_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        apart(train, save_checkpoint(tmp_path, "qwen3"), **settings)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_on_a_gpu_with_cuda_graphs(tmp_path, lora):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job = pool.submit(train, save_checkpoint(tmp_path, "qwen3_moe"), lora=lora)
        history, warnings = job.result()
    counts = [(it["certify/compared"] > 0, it["certify/mismatched"]) for it in steps_of(history)]
    assert counts == [(True, 0)] * 3 and not warnings
