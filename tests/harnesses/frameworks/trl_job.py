"""An ordinary TRL job with colocated vLLM, in a process that has vLLM."""

import logging
import os
from functools import partial
from logging.handlers import BufferingHandler

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from certify.protocol import Rank
from harnesses.common import distributed
from harnesses.vllm import compat
from harnesses.vllm.settings import LOOPBACK, PRIVATE
from tests.harnesses.transformers.test_own_job import build

WORDS = 300  # Fewer than the model's vocabulary, as in real checkpoints.
PROMPTS = ["w5", "w9 w8 w7 w6 w5 w4 w3 w10 w11", "w20 w21 w22", "w30 w31 w32 w33 w34 w35"]


def save_checkpoint(folder, kind):
    words = {f"w{n}": n for n in range(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(words, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens(["\n", "<|im_end|>"])  # verl asks a Qwen tokenizer for these.
    special = {"pad_token": "w0", "eos_token": "w1", "unk_token": "w2"}
    special["chat_template"] = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    build(kind).bfloat16().save_pretrained(folder)
    return str(folder)


def reward(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def train(checkpoint, ours=True, lora=False, fault=None, **settings):
    """Return the log entries, and certify's warnings."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from trl.generation import vllm_generation

    from harnesses.frameworks.trl import GRPOTrainer

    # With a process group already there, neither TRL nor vLLM opens a store to the network.
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )
    distributed.join(Rank(), torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    os.environ.update(PRIVATE | LOOPBACK)
    # vLLM would size its cache by the card's free memory, which other tests change.
    vllm_generation.LLM = partial(vllm_generation.LLM, kv_cache_memory_bytes=2**24)
    compat.inspect_models_in_process()
    logging.getLogger("harnesses").addHandler(warnings := BufferingHandler(100))
    usual = {
        "use_cpu": not torch.cuda.is_available(),
        "max_steps": 3,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 8,
        "temperature": 0.7,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_vllm": True,
        "vllm_max_model_length": 64,
        "vllm_gpu_memory_utilization": 0.05,
    }
    trainer = (GRPOTrainer if ours else trl.GRPOTrainer)(
        checkpoint,
        reward,
        trl.GRPOConfig(f"{checkpoint}/out", **usual | settings),
        Dataset.from_dict({"prompt": PROMPTS * 2}),
        peft_config=LoraConfig(r=4, target_modules="all-linear") if lora else None,
    )
    if fault:
        fault(trainer)
    trainer.train()
    return trainer.state.log_history, " ".join(it.getMessage() for it in warnings.buffer)


def skip_the_final_norm(trainer):
    generation = trainer.vllm_generation
    weights = generation._iter_named_params
    generation._iter_named_params = lambda: (it for it in weights() if it[0] != "model.norm.weight")


def change_an_epsilon(trainer):
    trainer.model.model.layers[1].post_attention_layernorm.variance_epsilon *= 100


def drop_a_prompts_first_token(trainer):
    generate = trainer.vllm_generation.generate
    trainer.vllm_generation.generate = lambda prompts, **rest: generate(
        [it[1:] or it for it in prompts], **rest
    )
