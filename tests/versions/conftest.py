"""These tests run in each of environments/, on the engines that it has: scripts/test-in NAME"""

from importlib.util import find_spec

collect_ignore_glob = [f"test_{it}*.py" for it in ("megatron", "vllm") if find_spec(it) is None]
