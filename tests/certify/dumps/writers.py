"""Dumps as NeMo RL writes them."""

import json

import numpy as np

from tests.certify.samples import certify

PROMPT = 3


def sample(seed=0, response=6, padding=2, **changes):
    """A sample whose sides are equal. Its values are still arrays, so a test can spoil them."""
    random = np.random.default_rng(seed)
    length = PROMPT + response
    index = np.arange(length + padding)
    mask = (index >= PROMPT) & (index < length)
    training = -random.exponential(size=len(index)).astype(np.float32)
    return {
        "token_ids": random.integers(1000, size=len(index)),
        "input_lengths": length,
        "token_loss_mask": mask.astype(int),
        "sample_loss_mask": 1.0,
        "generation_logprobs": np.where(mask, training, 0),
        "prev_logprobs": training,
    } | changes


def spoilt(seed=0, *, at=PROMPT + 1, generation=None, training=None, **changes):
    record = sample(seed, **changes)
    for key, value in ("generation_logprobs", generation), ("prev_logprobs", training):
        if value is not None:
            record[key][at] = value
    return record


def flip(values, index):
    values.view(np.int32)[index] ^= 1


def line(record):
    values = {k: [np.asarray(v).tolist()] for k, v in record.items() if v is not None}
    return json.dumps(values | {"idx": 0}) + "\n"


def write_step(folder, step, *records):
    path = folder / f"train_data_step{step}.jsonl"
    path.write_text("".join(map(line, records)))
    return path


def diff(capsys, *arguments):
    code, out, _ = certify(capsys, "diff", *arguments, "--json")
    return code, json.loads(out)
