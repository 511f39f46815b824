"""Multi-head latent attention, in the absorbed form of `common/latent.py`."""

from collections.abc import Iterator

from certify.core.spec import LatentAttention
from harnesses.blocks.attention import rope_cases
from harnesses.blocks.base import Case, Shapes, Step, elementwise


def steps(block: LatentAttention, norm: str) -> Iterator[Step]:
    """`q_rope` and `k_rope` hold only the values that are rotated."""
    heads, source = block.heads, norm
    if block.query_rank:
        yield Step("q_a", "linear", norm, block.query_rank)
        yield Step(source := "q_a_norm", "rms_norm", "q_a", block.query_rank)
    yield Step("q", "linear", source, heads * block.head_size)
    yield Step("kv_a", "linear", norm, block.latent + block.rope_size)
    yield Step("kv_a_norm", "rms_norm", "kv_a", block.latent)
    yield Step("q_rope", "rope", "q", heads * block.rope_size)
    yield Step("k_rope", "rope", "kv_a", block.rope_size)
    yield Step("q_absorbed", "grouped_linear", "q", heads * block.latent)
    yield Step("attended", "attention", "q_absorbed q_rope kv_a_norm k_rope", heads * block.latent)
    yield Step("attention", "grouped_linear", "attended", heads * block.value_size)
    yield Step("o", "row_parallel_linear", "attention")


def cases(block: LatentAttention, shapes: Shapes) -> Iterator[Case]:
    heads, latent, rank = block.heads // shapes.tp, block.latent, block.query_rank
    queries, size = heads * block.head_size, latent + block.rope_size
    if rank:
        yield from shapes.columns(rank, size)
        yield elementwise("rms_norm", rank, block.norm_epsilon)
        yield Case("linear", f"{rank} → {queries}", (rank, queries), 2 * rank * queries)
    else:
        yield from shapes.columns(queries) + shapes.columns(size)
    yield elementwise("rms_norm", latent, block.norm_epsilon)
    yield from rope_cases(block, shapes, block.rope_size, heads, 1)
    for inner, outer in (block.nope_size, latent), (latent, block.value_size):
        label = f"{inner} → {outer}, {heads} heads"
        yield Case("grouped_linear", label, (inner, outer, heads), 4 * inner * outer)
    label = f"{heads} heads over 1, of {size} with values of {latent}"
    shape = heads, 1, size, None, block.scale, False, latent
    yield Case("attention", label, shape, 2 * heads * (size + latent))
    yield shapes.row_parallel(heads * block.value_size)
