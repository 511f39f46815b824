"""Everything that we rely on inside Megatron-Core, each checked before it is used.

Releases are told apart by what they have, never by their number. Import this before Megatron
itself, so that a missing package is refused by name.
"""

from harnesses.common.patching import Seams
from harnesses.limits.megatron import version
from harnesses.limits.releases import remedy

_seams = Seams(lambda: f"megatron-core {version()}", remedy("megatron-core"))
require, patched = _seams.require, _seams.patched

version()
