"""verl's real FSDP engine, loss and configs, with a real vLLM where Ray would reach its server.

Run as: python -m tests.harnesses.frameworks.verl_job STORE RANK RANKS [OVERRIDE ...]
"""

import asyncio
import json
import os
import re
import sys
from functools import partial

import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.rollout.base import BaseRollout
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import response_from_nested

PROMPTS = [[5], list(range(3, 30)), [20, 21, 22], list(range(100, 112))]


class Rollout(BaseRollout):
    """verl's `ServerAdapter`, less Ray and the transport of weights."""

    resume = release = None

    def start(self):
        from verl.workers.rollout.vllm_rollout.utils import monkey_patch_compute_logits
        from vllm import LLM

        config, model = self.config, self.model_config
        shared = {it: config.get(it) for it in ("dtype", "load_format", "logprobs_mode")}
        self.llm = LLM(model.path, max_model_len=64, kv_cache_memory_bytes=2**22, **shared)
        self.llm.apply_model(partial(monkey_patch_compute_logits, vocab_size=len(model.tokenizer)))

    async def update_weights(self, weights, **_):
        weights = [
            (name, tensor.clone()) for name, tensor in weights if name != os.environ.get("SKIP")
        ]
        if dist.get_rank() == 0:
            self.llm.apply_model(partial(load, weights))
            self.llm.reset_prefix_cache()

    async def _execute_method(self, method, args=()):
        if dist.get_rank() == 0:
            self.llm.collective_rpc(method, args=args)

    def generate(self):
        from vllm import SamplingParams

        sampling = [
            SamplingParams(temperature=self.config.temperature, max_tokens=5 + n, logprobs=0)
            for n in range(len(PROMPTS))
        ]
        results = self.llm.generate(
            [{"prompt_token_ids": it} for it in PROMPTS], sampling, use_tqdm=False
        )
        return [
            (
                list(it.token_ids),
                [
                    entry[token].logprob
                    for token, entry in zip(it.token_ids, it.logprobs, strict=True)
                ],
            )
            for it in (result.outputs[0] for result in results)
        ]


def load(weights, model):
    model.load_weights(weights)


def batch_of(samples, config):
    def nested(rows):
        return torch.nested.as_nested_tensor(
            [torch.as_tensor(it) for it in rows], layout=torch.jagged
        )

    responses, logprobs = zip(*samples, strict=True)
    sequences = [prompt + response for prompt, response in zip(PROMPTS, responses, strict=True)]
    columns = {
        "prompts": PROMPTS,
        "responses": responses,
        "input_ids": sequences,
        "position_ids": [torch.arange(len(it)) for it in sequences],
        "response_mask": [[1] * len(it) for it in responses],
        "loss_mask": [[1] * len(it) for it in responses],
        "rollout_log_probs": logprobs,
        "advantages": [[n - 1.5] * len(it) for n, it in enumerate(responses)],
    }
    batch = TensorDict({name: nested(rows) for name, rows in columns.items()}, len(PROMPTS))
    tensordict_utils.assign_non_tensor(
        batch,
        temperature=config.rollout.temperature,
        use_remove_padding=config.model.use_remove_padding,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=2,
        global_batch_size=len(PROMPTS),
        calculate_entropy=True,
    )
    return batch


def main(store, rank, ranks, *overrides):
    prefixed = [re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", it) for it in overrides]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", prefixed).actor_rollout_ref
    model = omega_conf_to_dataclass(config.model)
    actor = omega_conf_to_dataclass(config.actor)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=int(ranks))
    engine = EngineRegistry.new(
        "language_model",
        actor.strategy,
        model_config=model,
        engine_config=actor.engine,
        optimizer_config=actor.optim,
        checkpoint_config=actor.checkpoint,
    )
    engine.initialize()
    rollout, steps = Rollout(config.rollout, model, None), []
    if dist.get_rank() == 0:
        rollout.start()
    for _ in range(2):
        asyncio.run(rollout.update_weights(engine.get_per_tensor_param()[0]))
        shared = [rollout.generate() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(shared)
        batch = batch_of(shared[0], config)
        with engine.eval_mode():
            scored = engine.infer_batch(batch.clone())["model_output"]["log_probs"]
        batch["old_log_probs"] = response_from_nested(scored, batch["response_mask"])
        with engine.train_mode():
            metrics = engine.train_batch(batch, partial(ppo_loss, config=actor))["metrics"]
        bits = (
            batch[it].values().float().view(torch.int32)
            for it in ("old_log_probs", "rollout_log_probs")
        )
        differing = torch.ne(*bits)
        steps.append({"tokens": len(differing), "differing": int(differing.sum())})
        steps[-1] |= {
            name: it for name, it in metrics.items() if name.startswith(("certify", "grad"))
        }
    print("STEPS", json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
