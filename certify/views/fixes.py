"""What to do about a failure, from what its report holds. docs/causes.md has the long form."""

import re
from collections.abc import Iterator

from certify.core.resolved import OUR_KERNELS
from certify.core.schema import ROLES, Role
from certify.report.divergence import ROUTING, UNKNOWN, Divergence
from certify.report.schema import Report

# Triggers are words, in released reports too. The first pattern that matches gives the fix.
BY_TRIGGER = {
    "not repeatable|new process": "reduce in a fixed order, with no atomics, and autotune only "
    "what moves no bit",
    "other rows": "share no scale between rows, and drop padding before any reduction over rows",
    "strides|place in the batch": "mask tails and unaligned inputs in the main code path",
    r"\brows?\b(?! is)": "keep the order of the reduction the same at every row count",
    "decode and prefill": "use one reduction for decode and prefill, split at fixed positions",
    "left padding": "start position ids at each sequence's first token",
    "packed sequences": "pass the sequences' boundaries to every operator that looks back",
    "sequences|other requests": "keep the size of KV splits and tiles independent of the batch",
    "cut|paged|warm|preemption": "read cached and new tokens in one pass, and align chunks with "
    "the kernel's grid",
    "keys|position": "split the reduction at fixed absolute positions, and merge in a fixed order",
    "rank": "gather float32 partials, and add them in rank order",
    "CUDA graphs": "zero a graph's padding rows, and do not let its padded size choose the kernel",
    "gradients": "run the same forward kernel with and without gradients",
    "tied": "give ties to the lower expert id, on both sides",
    "temperature|top-": "divide by the temperature and renormalise alike on both sides",
}
# Where each side is consistent alone.
BY_OPERATOR = {
    "experts|glu|squared_relu|sigmoid": "use one formula for the activation, and round it once",
    "rms_norm|residual": "round the residual sum and the norm at the same points on both sides",
    "rope": "share one float32 RoPE table",
    "row_parallel_linear": "split K at the same places on both sides, as equal TP sizes do",
    "route": "score in float32 on both sides, and give ties to the lower expert id",
    "combine": "sum a token's experts in one order, whatever the expert parallelism",
    "logprobs": "use one float32 log-softmax on both sides",
}
NO_KERNELS = "the invariant stack lacks this family: gate its drift with tolerance"
SAME_INPUTS = "compare the operator's weights and arguments between the sides"


def fixes(report: Report) -> Iterator[str]:
    """One or two things to do, for a report that failed."""
    divergence = report.divergence
    if report.kind == "dump":
        yield "pass the job's recipe to `certify check` for likely causes, and to `certify run`"
    elif divergence and (fix := _beyond_kernels(divergence)):
        yield fix
    elif not report.tokens.differ:
        yield _wrong_values(report)
    elif report.kind != "run":
        yield from _of_a_server(report)
    else:
        yield from _unequal_bits(report)


def replaced_kernels(report: Report) -> dict[tuple[Role, str], str]:
    """The targets, by side and operator, of the user's kernels that may be at fault."""
    divergence = report.divergence
    traced = divergence if divergence and divergence.operator != UNKNOWN else None
    return {
        (role, operator): str(target)
        for role in (traced and traced.inconsistent) or ROLES
        if isinstance(kernels := report.setting(f"{role}.kernels"), dict)
        for operator, target in kernels.items()
        if traced is None or operator in (traced.operator, *traced.fused)
    }


def _beyond_kernels(divergence: Divergence) -> str | None:
    """Faults that invariant kernels would not cure."""
    if divergence.operator == "refit":
        return "send the whole tensor in its own dtype, once every rank's optimizer step has ended"
    if divergence.operator == "prefix_cache":
        if divergence.trigger == "after an update":
            return "reset the prefix cache at every refit"
        return "keep the prefix cache in the model's dtype, and reset it when the weights change"
    if any("far beyond rounding" in note for note in divergence.notes):
        return f"this is an error, not rounding: {SAME_INPUTS}, and then its formula"
    if any("compare the weights" in note for note in divergence.notes):
        return SAME_INPUTS
    return None


def _of_a_server(report: Report) -> Iterator[str]:
    if any("another model" in reason for reason in report.reasons):
        yield "set model.name to the weights that the server has loaded"
        return
    yield "switch certify's kernels on in the server, and use training.stack=invariant"
    yield "to find the operator, run the same engine with generation.engine, and no generation.url"


def _wrong_values(report: Report) -> str:
    if report.precision and any(report.precision.differences()):
        return "give each module the same format on both sides, in the precision recipe"
    if report.routing and report.routing.flipped:
        return BY_OPERATOR["route"]
    if report.kernel_faults:
        return "keep the kernel's order of summation fixed, and check it with `certify kernels`"
    if report.tokens.non_finite and report.setting("precision.dtype") == "fp16":
        return "float16 may have overflowed: try precision.dtype=bf16"
    return "check the weights and their conversion, and each kernel with `certify kernels`"


def _unequal_bits(report: Report) -> Iterator[str]:
    divergence, replaced = report.divergence, replaced_kernels(report)
    stacks = {report.setting(f"{role}.stack") for role in ROLES}
    if report.precision and any(report.precision.differences()):
        yield _wrong_values(report)
    elif divergence and divergence.operator != UNKNOWN and replaced:
        targets = " and ".join(dict.fromkeys(replaced.values()))
        alike = "round and sum as the other side's kernel does"
        yield f"in {targets}, {_of_the_kernel(divergence) or alike}"
    elif divergence and "stock" not in stacks and (fix := _of_the_kernel(divergence)):
        yield fix
    elif stacks == {"invariant"} and divergence is None:
        yield "find the operator with `certify explain`"
    elif stacks == {"invariant"} and divergence and divergence.operator == UNKNOWN:
        yield "run again without torch.compile and CUDA graphs, which hide the operator"
    elif stacks == {"invariant"}:
        yield SAME_INPUTS
    if stacks != {"invariant"}:
        yield NO_KERNELS if ROUTING in report.scope.not_covered else OUR_KERNELS


def _of_the_kernel(divergence: Divergence) -> str | None:
    if divergence.trigger:
        table, found = BY_TRIGGER, divergence.trigger
    elif divergence.inconsistent:
        return "make each row's result depend on that row and its own sequence alone"
    else:
        table, found = BY_OPERATOR, divergence.operator
    return next((fix for pattern, fix in table.items() if re.search(pattern, found)), None)
