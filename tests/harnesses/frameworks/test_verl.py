"""verl's FSDP engine against vLLM, in verl's own pinned environment."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.end_to_end.command import environment
from tests.harnesses.frameworks.trl_job import save_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("verl"), reason="needs verl")]
SWITCH = "model.external_lib=harnesses.frameworks.verl"
USUAL = [
    "actor.strategy=fsdp2",  # FSDP1 needs an accelerator.
    "actor.optim.lr=1e-2",
    "actor.ppo_micro_batch_size_per_gpu=2",
    "actor.fsdp_config.use_torch_compile=false",
    "rollout.name=vllm",
    "rollout.temperature=0.7",
    "rollout.tensor_model_parallel_size=1",
]
VARIABLES = {
    "VERL_USE_EXTERNAL_MODULES": "tests.harnesses.frameworks.verl_on_cpu",
    "VERL_ENGINE_DEVICE": "cuda",
    "CERTIFY_VLLM_CPU": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For `apply_model`, on this machine's own sockets.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork would take the trainer's process group.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def job(folder, *overrides, kind="qwen3", ranks=1, **variables):
    """Return rank 0's steps, or None if it failed, and its output."""
    settings = [f"model.path={save_checkpoint(folder / 'model', kind)}", *USUAL, *overrides]
    command = [sys.executable, "-m", "tests.harnesses.frameworks.verl_job", folder / "store"]
    options = {"env": environment(**VARIABLES, **variables), "stderr": subprocess.STDOUT}
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = [
        subprocess.Popen(
            [*command, str(rank), str(ranks), *settings], stdout=log.open("w"), **options
        )
        for rank, log in enumerate(logs)
    ]
    try:
        processes[0].wait(800)
    finally:
        for process in processes:
            process.kill()
    output = logs[0].read_text()
    _, found, rest = output.partition("STEPS ")
    return json.loads(rest.splitlines()[0]) if found else None, output


@pytest.mark.parametrize(
    ("kind", "ranks", "overrides"),
    [
        ("qwen3", 1, []),
        ("qwen3_moe", 2, ["actor.fsdp_config.ulysses_sequence_parallel_size=2"]),
        (
            "qwen3",
            1,
            ["model.lora_rank=4", "model.lora.merge=true", "model.use_remove_padding=false"],
        ),
    ],
    ids=str,
)
def test_no_bit_differs_before_or_after_an_update(tmp_path, kind, ranks, overrides):
    steps, output = job(tmp_path, SWITCH, *overrides, kind=kind, ranks=ranks)
    assert steps, output[-5000:]
    for step in steps:
        assert step["certify/compared"] == [step["tokens"]] != [0]
        assert step["certify/mismatched"] == [step["differing"]] == [0] and step["grad_norm"] > 0


def test_without_the_override_it_differs(tmp_path):
    steps, output = job(
        tmp_path,
        "model.use_remove_padding=false",
        "+model.override_config.attn_implementation=sdpa",
    )
    assert steps and steps[0]["differing"] > 0, output[-5000:]


def test_a_weight_that_never_arrives_is_named(tmp_path):
    steps, output = job(tmp_path, SWITCH, SKIP="model.norm.weight")
    assert steps and steps[0]["certify/mismatched"] == [steps[0]["differing"]] != [0], output[
        -5000:
    ]
    assert "Stale weights" in output and "first model.norm.weight" in output


def test_a_rollout_that_cannot_be_bitwise_is_refused(tmp_path):
    steps, output = job(tmp_path, SWITCH, "rollout.top_p=0.9", "rollout.dtype=float16")
    assert steps is None and "vLLM computes in float16" in output and "top_p=1" in output
