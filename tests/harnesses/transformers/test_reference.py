from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from certify.protocol import Config, Model
from harnesses.models.presets import PRESETS
from harnesses.transformers.reference import Reference


def test_a_chat_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "2025-01-01": 1, "hello": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    model = Model("dated", PRESETS["tiny-dense"], tmp_path, 0)
    assert Reference(Config(), model, lambda tokens: None).encode_prompts(["hello"]) == [[1, 2]]
