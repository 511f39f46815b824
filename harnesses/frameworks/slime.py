"""The functions for slime's three `--custom-megatron-*` flags. They have not run inside slime."""

import copy
import importlib
import sys
from functools import cache, partial
from typing import Any

from megatron.core.utils import unwrap_model
from torch import Tensor
from transformers import AutoConfig

from harnesses.common.forwards import is_replaced
from harnesses.common.patching import Seams
from harnesses.frameworks.settings import refuse_settings, slices_for
from harnesses.megatron import make_invariant
from harnesses.training import token_logprobs

__all__ = ["before_log_prob", "before_train_step", "init"]

_seams = Seams(lambda: "This slime", "Call harnesses.training.token_logprobs in its place.")
_architecture = cache(AutoConfig.from_pretrained)
SCORE, NORMALISE = "get_log_probs_and_entropy", "calculate_log_probs_and_entropy"


def init(args: Any) -> None:
    """For `--custom-megatron-init-path`: replace slime's log-softmax, wherever it was imported."""
    gaps = {
        "Set --rollout-top-p 1 and --rollout-top-k -1.": args.rollout_top_p < 1
        or args.rollout_top_k > 0,
        "Remove --allgather-cp.": getattr(args, "allgather_cp", False),
    }
    refuse_settings("slime", gaps)
    loss = importlib.import_module("slime.backends.megatron_utils.loss")
    _seams.require(loss, SCORE, NORMALISE)
    original = getattr(loss, SCORE)
    for name, module in list(sys.modules.items()):
        if name.startswith("slime.") and vars(module).get(SCORE) is original:
            setattr(module, SCORE, partial(_score, loss, original))
    args.certify_logprobs = True


def before_log_prob(args: Any, model: Any, *_: Any) -> None:
    """For `--custom-megatron-before-log-prob-hook-path`."""
    flag = "--custom-megatron-init-path harnesses.frameworks.slime.init"
    refuse_settings("slime", {f"Add {flag}.": not getattr(args, "certify_logprobs", False)})
    layers = unwrap_model(model)[0].decoder.layers
    if not any(map(is_replaced, layers.modules())):
        tp = args.rollout_num_gpus_per_engine
        slices = slices_for(tp, 1 if getattr(args, "sglang_ep_size", 1) > 1 else tp)
        make_invariant(model, _architecture(args.hf_checkpoint), **slices)


def before_train_step(args: Any, rollout: int, step: int, model: Any, *_: Any) -> None:
    """For `--custom-megatron-before-train-step-hook-path`."""
    before_log_prob(args, model)


def _score(loss: Any, original: Any, logits: Tensor, *, args: Any, **rest: Any) -> Any:
    """The temperature moves into our kernel: on CUDA, slime multiplies by its reciprocal."""
    unscaled = copy.copy(args)
    unscaled.rollout_temperature = 1.0
    with _seams.patched(loss, NORMALISE, partial(normalise, args)):
        return original(logits, args=unscaled, **rest)


def normalise(
    args: Any, logits: Tensor, tokens: Tensor, group: Any, with_entropy: bool = False, **_: Any
) -> tuple[Tensor, Tensor | None]:
    logprobs, entropy = token_logprobs(
        logits,
        tokens,
        temperature=args.rollout_temperature,
        entropy=with_entropy,
        group=group,
        vocabulary=_architecture(args.hf_checkpoint).vocab_size,
    )
    return logprobs[:, None], entropy
