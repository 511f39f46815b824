"""GRPO updates through Megatron's own data-parallel wrapper and Adam."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from certify.protocol import Completion, Request
from harnesses.common.grpo import clipped_loss
from harnesses.megatron.scoring import Scoring
from harnesses.megatron.settings import Settings


class Trainer:
    def __init__(self, network: Any, settings: Settings, learning_rate: float, clip: float) -> None:
        config, self.clip = network.config, clip
        ddp = settings.build("ddp", DistributedDataParallelConfig)
        self.model = DistributedDataParallel(config, ddp, network)
        precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
        adam = settings.build("optimizer", OptimizerConfig, lr=learning_rate, **precision)
        self.optimizer = get_megatron_optimizer(adam, [self.model])
        for group in self.optimizer.param_groups:
            group["fused"] = True  # Or PyTorch's Adam makes one more float32 copy of the model.
        config.finalize_model_grads_func = finalize_model_grads
        if ddp.overlap_grad_reduce:
            config.no_sync_func = self.model.no_sync
        # The wrapper's hooks then gather a step's new parameters during the next forward pass.
        self.gathers_late: bool = ddp.overlap_param_gather

    def step(
        self, scoring: Scoring, advantages: Sequence[float], old: Sequence[Completion]
    ) -> list[Completion | None]:
        job = scoring.job
        order = {request.id: index for index, request in enumerate(job.requests)}

        def loss(requests: Sequence[Request], logprobs: torch.Tensor) -> torch.Tensor:
            part = [order[request.id] for request in requests]
            before, gains = [old[it] for it in part], [advantages[it] for it in part]
            # The schedule averages over microbatches, and the loss is a mean over tokens.
            return (
                clipped_loss(logprobs, before, gains, self.clip) * len(job.batches()) / job.tokens
            )

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        completions = scoring.run(self.model, loss)
        if not self.optimizer.step()[0]:
            raise RuntimeError("Megatron's optimizer skipped the step.")
        self.optimizer.zero_grad()
        return completions
