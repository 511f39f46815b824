"""Read and patch vLLM's insides. What a release lacks is refused by name."""

from importlib.util import find_spec

from harnesses.common.patching import Seams
from harnesses.limits.releases import remedy
from harnesses.limits.vllm import version

_seams = Seams(lambda: f"vLLM {version()}", remedy("vllm"))
require, replace, wrap, patched = _seams.require, _seams.replace, _seams.wrap, _seams.patched


def has_module(name: str) -> bool:
    return find_spec(name) is not None
