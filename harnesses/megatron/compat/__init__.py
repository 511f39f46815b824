"""Everything that we rely on inside Megatron-Core, each checked before it is used.

Import this before Megatron itself, so that a missing or other release is refused by name.
"""

from harnesses.common.patching import Seams
from harnesses.limits.megatron import VERSION, check_version

_seams = Seams(lambda: "This megatron-core", f"Install the release {VERSION}.")
require, patched = _seams.require, _seams.patched

check_version()
