"""Where the harness runs Megatron otherwise than a job does."""

from certify.protocol import Setup
from harnesses.common.readout import OUR_DRAW
from harnesses.megatron import delta, fp8, sampling
from harnesses.megatron.settings import SECTIONS, Settings


def unlike_a_job(setup: Setup, settings: Settings) -> list[str]:
    generating, invariant = setup.role == "generation", setup.side.stack == "invariant"
    changed = settings.changed(setup.side.options, SECTIONS[setup.role])
    filters = "the filters of Megatron's sampler" if sampling.HAS_FILTERS else "certify's filters"
    notes = {
        OUR_DRAW: generating,
        "certify steps the engine itself, without Megatron's coordinator or server": generating,
        "logprobs are harnesses.kernels.logprobs of the logits, which a job must use too, in "
        "place of Megatron's or its framework's": invariant,
        f"the trainer returns logits, which went through {filters} and "
        "PyTorch's log_softmax: an RL framework's own may round otherwise": not (
            generating or invariant
        ),
        delta.NOTE: setup.model.spec.delta,
        fp8.NOTE: fp8.asked(setup),
        f"certify's defaults stand in for Megatron's: {', '.join(changed)}": changed,
    }
    return [note for note, holds in notes.items() if holds]
