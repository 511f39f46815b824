"""Whether a server's JSON still has the bits of the float32 logprobs that it computed."""

from collections.abc import Callable, Sequence

import numpy as np

from certify.core.errors import Inconclusive

CLAMP = -9999
ENOUGH = 32  # So many exact logprobs are never all round by chance.
ROUNDINGS: dict[str, Callable[[float], bool]] = {
    "6 decimals or fewer": lambda it: round(it, 6) == it,
    "6 digits or fewer": lambda it: float(f"{it:.6g}") == it,
    "16 bits": lambda it: not np.float32(it).view(np.uint32) & 0x1FFF,
}


def check_fidelity(logprobs: Sequence[float], url: str) -> None:
    if clamped := [it for it in logprobs if -np.inf < it <= CLAMP]:
        raise Inconclusive(
            f"the server at {url} clamped {len(clamped):,} logprobs to {clamped[0]:g}, which hides "
            "their bits. Remove whatever masks or biases its logits"
        )
    # A token that is all but certain has a round logprob, such as 0 or -2^-23.
    telling = {it for it in logprobs if -np.inf < it < -1e-3}
    for rounding, is_round in ROUNDINGS.items():
        if len(telling) >= ENOUGH and all(map(is_round, telling)):
            raise Inconclusive(
                f"the server at {url} rounds its logprobs to {rounding}, so their bits cannot be "
                "compared. Name the engine's own port, and have it return float32 logprobs"
            )
