"""verl's whole trainer on one GPU, with Ray on loopback and its usage reports off."""

import json
import subprocess
import sys

import pandas as pd
import pytest

from tests.end_to_end import gpu
from tests.end_to_end.command import environment
from tests.harnesses.frameworks.trl_job import PROMPTS, save_checkpoint

pytestmark = [*gpu.ON_A_GPU, gpu.needs("verl")]
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's address is then loopback, with no probe.
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}
WORKER = """
    model.external_lib=harnesses.frameworks.verl actor.optim.lr=1e-2 actor.ppo_mini_batch_size=2
    actor.ppo_micro_batch_size_per_gpu=4 actor.use_kl_loss=true
    ref.log_prob_micro_batch_size_per_gpu=4
    rollout.name=vllm rollout.n=4 rollout.temperature=0.7 rollout.tensor_model_parallel_size=1
    rollout.gpu_memory_utilization=0.1 rollout.log_prob_micro_batch_size_per_gpu=8
    rollout.max_model_len=64 rollout.max_num_seqs=16 rollout.agent.num_workers=1
    rollout.checkpoint_engine.update_weights_bucket_megabytes=64
"""
TRAINER = """
    algorithm.adv_estimator=grpo data.train_batch_size=4 data.max_prompt_length=16
    data.max_response_length=12 data.dataloader_num_workers=0 reward.num_workers=1
    trainer.n_gpus_per_node=1 trainer.total_training_steps=2 trainer.val_before_train=false
    trainer.logger=[file] +ray_kwargs.ray_init.include_dashboard=false
    +actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_memory_bytes=4000000000
    ray_kwargs.ray_init.num_cpus=32 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""


def private(home):
    """With its reports off, Ray still asks for a cloud's metadata unless it finds this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return environment(**PRIVATE, HOME=str(home))


def compute_score(solution_str, **_):
    return len(solution_str) % 7 / 7


def arguments(folder, kind):
    rows = [
        {"prompt": [{"role": "user", "content": it}], "data_source": "words"}
        | {"reward_model": {"ground_truth": ""}, "extra_info": {"index": index}}
        for index, it in enumerate(PROMPTS * 2)
    ]
    pd.DataFrame(rows).to_parquet(data := folder / "prompts.parquet")
    worker = [f"model.path={save_checkpoint(folder / 'model', kind)}", *WORKER.split()]
    paths = [f"data.{it}_files={data}" for it in ("train", "val")]
    paths.append(f"reward.custom_reward_function.path={__file__}")
    return [*(f"actor_rollout_ref.{it}" for it in worker), *TRAINER.split(), *paths]


@pytest.mark.parametrize(("kind", "strategy"), [("qwen3", "fsdp"), ("qwen3_moe", "fsdp2")])
def test_two_steps_have_no_differing_bit(tmp_path, kind, strategy):
    settings = *arguments(tmp_path, kind), f"actor_rollout_ref.actor.strategy={strategy}"
    variables = private(tmp_path) | {"VERL_FILE_LOGGER_PATH": str(log := tmp_path / "steps.jsonl")}
    with (output := tmp_path / "output.log").open("w") as file:
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *settings]
        done = subprocess.run(command, cwd=tmp_path, env=variables, stdout=file, stderr=file)
    assert done.returncode == 0, output.read_text()[-6000:]
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    steps = [it for it in steps if "actor/grad_norm" in it]
    assert len(steps) == 2
    for step in steps:
        assert step["actor/certify/compared"] == 16 * step["response_length/mean"]
        assert step["actor/certify/mismatched"] == step["training/rollout_probs_diff_max"] == 0
        assert step["actor/grad_norm"] > 0
