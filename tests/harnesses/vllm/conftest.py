from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def _needs_vllm():
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM")
