"""A setting that would be ignored is refused, and leaves nothing behind."""

import pytest

from certify.core.errors import UsageError
from tests.inline import run_inline


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("generation.engine=transformer", "no engine 'transformer'. Use .*transformers"),
        ("generation.engine=no_such.module:Engine", "does not load"),
        ("training.stack=native", "training.stack=native is not supported"),
        ("generation.layout.tp=2", "generation.layout.tp=2 is not supported"),
        ("training.layout.sequence_parallel=true", "sequence_parallel=true is not supported"),
        ("precision.first_layers_bf16=2", "precision.recipe is not set"),
        ("training.kernels.lineer=a:b", "Did you mean linear"),
        ("training.kernels.linear=no_such:linear", "does not load"),
        ("training.kernels.linear=math.sqrt", "package.module:function"),
        ("training.kernels.linear=math:pi", "not a function"),
        ("training.stack=stock training.kernels.linear=math:sqrt", "needs training.stack=inv"),
        ("training.options.attn_implementation=eager", "would be ignored"),
        ("training.stack=stock training.options.attn_implementation=fast", "Use sdpa, eager"),
        ("precision.recipe=nothing.yaml", "nothing.yaml is neither a file nor a shipped recipe"),
        ("training.python=no-such-python", "not an executable file"),
        ("training.python=/bin/false", "cannot import certify"),
        ("sampling.max_new_tokens=9000", "outgrows the model's context of 8192"),
    ],
)
def test_unsupported_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        run_inline(tmp_path / "out/run", *settings.split())
    assert not list(tmp_path.glob("out/*"))


def test_token_ids_beyond_the_vocabulary_are_refused(tmp_path):
    (tmp_path / "ids.jsonl").write_text("[1, 2]\n[3, 1000]\n")
    with pytest.raises(UsageError, match=r"Prompt 2 .* token id 1000"):
        run_inline(tmp_path / "run", f"prompts={tmp_path / 'ids.jsonl'}")
