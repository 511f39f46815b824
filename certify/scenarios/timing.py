"""The jobs that are timed. Every stack, and every round, gets the same ones."""

from itertools import product

import numpy as np

from certify.core.errors import UsageError
from certify.core.schema import Config, Role
from certify.protocol import Job, Model, Request, Schedule


def check_workload(config: Config, model: Model) -> None:
    bench, context = config.bench, model.config.get("max_position_embeddings")
    lengths = {
        "generation": ("bench.prompt_tokens + bench.new_tokens", bench.generation_tokens),
        "training": ("bench.training_tokens", bench.training_tokens),
    }
    for name, length in (lengths[role] for role in bench.roles):
        if isinstance(context, int) and length > context:
            raise UsageError(
                f"{name} is {length:,}, but the model's context is {context:,}. Use fewer tokens."
            )


def timed_jobs(config: Config, model: Model, role: Role) -> list[Job]:
    """Random tokens share no prefix, and sequences of one length need no padding."""
    bench, random = config.bench, np.random.default_rng(config.sampling.seed)
    vocabulary = model.config.get("vocab_size")
    if not isinstance(vocabulary, int):
        raise UsageError(f"The config.json of {model.name} has no vocab_size. Add it.")

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(random.integers(vocabulary, size=count).tolist())

    def request(id: int, length: int) -> Request:
        if role == "generation":
            return Request(id, tokens(length), bench.new_tokens)
        forced = tokens(length - 1)
        return Request(id, tokens(1), len(forced), forced)

    def job(size: int, length: int) -> Job:
        requests = [request(id, length) for id in range(size)]
        return Job(requests, config.sampling, Schedule(size, role == "training"))

    if role == "training":
        return [job(bench.training_batch, bench.training_tokens)]
    return [job(*it) for it in dict.fromkeys(product(bench.batch_sizes, bench.prompt_lengths))]
