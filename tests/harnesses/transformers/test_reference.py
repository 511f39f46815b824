import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from certify.families import presets
from certify.protocol import Config, Model
from harnesses.transformers.reference import Reference


def test_a_chat_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "2025-01-01": 1, "hello": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    model = Model("dated", presets()["tiny-dense"], tmp_path, 0)
    assert Reference(Config(), model, lambda tokens: None).encode_prompts(["hello"]) == [[1, 2]]


@pytest.mark.slow
def test_the_reference_leaves_an_installed_mamba_package_alone(tmp_path):
    """An engine under test may run the same kernels, so they cannot vouch for it."""
    (tmp_path / "causal_conv1d.py").write_text("open(__file__ + '.imported', 'w')")
    script = """
from certify.protocol import *
from certify.families import presets
from harnesses.transformers.reference import Reference
reference = Reference(Config(), Model("hybrid", presets()["tiny-hybrid"], None, 0), int)
reference.score(Job([Request(0, (1,), 2, (2, 3))], Sampling(), Schedule(1)), "fp32")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert not (tmp_path / "causal_conv1d.py.imported").exists()
