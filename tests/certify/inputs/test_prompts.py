import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from certify.core.errors import UsageError
from certify.inputs import prompts
from certify.inputs.prompts import load_prompts

TEXTS = ["Why, then?", "Où; ça"]
USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}


@pytest.fixture
def load(tmp_path):
    def load(suffix, text):
        path = tmp_path / f"prompts{suffix}"
        path.write_text(text, encoding="utf-8")
        return load_prompts(str(path))

    return load


def test_the_built_in_prompts_make_a_ragged_batch():
    lengths = [len(turn["content"]) for (turn,) in load_prompts(None)]
    assert len(set(lengths)) == 6
    assert max(lengths) > 10 * min(lengths)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "\ufeffWhy, then? \r\n\r\nOù; ça"),
        (".txt", '{"prompt": "Why, then?"}\n{"prompt": "Où; ça"}'),
        (".csv", 'id,prompt\n1,"Why, then?"\n2,Où; ça\n'),
        (".csv", 'prompt\n"Why, then?"\nOù; ça\n'),
        (".CSV", 'My export;\n\nID; Question \n1;Why, then?\n;\n2; "Où; ça";\n'),
        (".csv", 'sep=;\nprompt;id\nWhy, then?;1\nprompt;id\n"Où; ça"\n'),
        (".csv", "id\tprompt\n1\tWhy, then?\n2\tOù; ça\n"),
        (".csv", 'prompt\nWhy, then?\n"Où; ça"\n'),
        (".txt", "ID\tPrompt\n1\tWhy, then?\n2\tOù; ça\n"),
        (".tsv", "prompt\nWhy, then?\nOù; ça\n"),
        (".json", '["Why, then?", "Où; ça"]'),
        (".json", '{"prompts": [{"Prompt": "Why, then?"}, {"question": "Où; ça"}]}'),
        (".json", '{"prompt": "Why, then?"}\n{"prompt": "Où; ça"}'),
        (".jsonl", '\n{"text": "x", "prompt": "Why, then?"}\n\n"Où; ça"\n'),
    ],
)
def test_text_prompts_read_the_same_in_every_form(load, suffix, text):
    assert load(suffix, text) == TEXTS


def test_text_that_only_looks_structured_stays_text(load):
    assert load(".txt", "[1, 2] is a list\n{x}") == ["[1, 2] is a list", "{x}"]
    assert load(".csv", 'prompt\n"[1, 2] or 3"\n007\n"a\n\nb"') == ["[1, 2] or 3", "007", "a\n\nb"]


@pytest.mark.parametrize(
    "text",
    [
        '{"input": "What is 2 + 2?", "output": "4"}\n',
        '[\n  {"input": "What is 2 + 2?"}\n]',
        '{"data": [{"prompt": "Why?"}]}',
        '{"prompt": "Why?",}\n',
        "{'prompt': 'Why?'}\n",
        '["Why?", "How?"]',
        "[48, 31, 42]\n[7]\n",
    ],
)
def test_json_in_a_text_file_gives_what_it_gives_as_jsonl(load, text):
    def outcome(suffix):
        try:
            return load(suffix, text)
        except UsageError as error:
            return str(error).replace(suffix, "")

    assert outcome(".txt") == outcome("") == outcome(".jsonl") != text.splitlines()


def test_cells_that_look_like_values_stay_text(load):
    cells = ["NA", "null", "nan", "None", "True", "007", "1e5", "1.10", "9" * 30, "#1", "a\\b"]
    assert load(".csv", "id,prompt\n" + "".join(f"1,{cell}\n" for cell in cells)) == cells
    assert load(".csv", "prompt\n007\n1e5") == ["007", "1e5"]


def test_short_rows_and_empty_cells_past_the_header_are_read(load):
    assert load(".csv", "prompt,answer\na" + "," * 100 + "\nb\nc,d,") == ["a", "b", "c"]


def test_a_fault_far_down_a_table_is_named_by_its_line(load):
    rows = "id,prompt\n" + '1,"two\nlines"\n' * 4100
    assert load(".csv", rows) == ["two\nlines"] * 4100
    with pytest.raises(UsageError, match="line 8202: invalid CSV"):
        load(".csv", rows + '2,"open\n3,more\n')


def test_a_long_cell_is_read(load):
    assert load(".csv", "prompt\n" + "a" * 200_000) == ["a" * 200_000]


@pytest.mark.parametrize(
    "record",
    [
        [USER, ANSWER],
        {"messages": [USER, ANSWER, {"role": "assistant", "content": None}]},
        {"prompt": [USER]},
        {"prompt": "the chat is preferred", "messages": [USER]},
        {"messages": [{"Role": "User", "content": [{"type": "text", "text": "H"}, "i"]}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "value": "Hi"}]}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    ],
)
def test_chats_read_the_same_in_every_form(load, record):
    assert load(".jsonl", json.dumps(record)) == load(".json", json.dumps([record])) == [[USER]]


def test_only_trailing_answers_are_dropped(load):
    chat = [{"role": "system", "content": "Be brief"}, USER, ANSWER, USER]
    cell = json.dumps([*chat, ANSWER]).replace('"', '""')
    assert load(".csv", f'messages\n"{cell}"') == [chat]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".jsonl", "[0, 20]"),
        (".json", "[[0, 20]]"),
        (".jsonl", '{"prompt": "x", "input_ids": [0, 20]}'),
        (".csv", 'Token IDs\n"[0, 20]"'),
        (".csv", "input_ids\n0 20"),
        (".csv", 'prompt\n"[0, 20]"'),
        (".csv", 'id,question\n1,"[ 0\n 20]"'),
        (".txt", "id\tprompt\n1\t[0, 20]"),
    ],
)
def test_token_ids_read_the_same_in_every_form(load, suffix, text):
    assert load(suffix, text) == [[0, 20]]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".txt", " \n", "no prompts"),
        (".csv", "prompt\n", "no prompts"),
        (".json", "[]", "no prompts"),
        (".xlsx", "x", "not read from .xlsx"),
        (".parquet", "x", "cannot be read as Parquet"),
        (".csv", "\na;b\n1;2", r'line 2: none of the fields \["a", "b"\]'),
        (".csv", "prompt,Prompt\na,b", "line 1: two prompt columns"),
        (".csv", 'id,prompt\n1,"a\nb"\n2,c, d', "line 4: the row has 3 cells"),
        (".csv", 'prompt\na\n"b\nc', "line 3: invalid CSV"),
        (".csv", 'id,prompt\n1,"Stop" she said\n2,b', "line 2: invalid CSV"),
        (".csv", "id,prompt\n1,a,b\n2,c,d", "line 2: the row has 3 cells"),
        (".csv", "id,prompt\n1,a\n2,", "line 3, prompt: the prompt is empty"),
        (".csv", "prompt\n[1 2 ... 9]", "line 2: prompt is a list that was cut short"),
        (".csv", 'prompt\n"[1, -100]"', 'line 2, prompt: "-100" is not a token id'),
        (".txt", '# Exported\n{"prompt": "a"}', "line 2 is a JSON record"),
        (".csv", "messages\nHi", "line 2: messages is .* JSON list"),
        (".jsonl", '"a"\n\n{"prompt": }', "line 3, column 12: invalid JSON"),
        (".jsonl", '"a"\n{"query": "b"}', "line 2: none of the fields"),
        (".jsonl", '{"prompt": "a", "Prompt": "b"}', "2 fields are named prompt"),
        (".jsonl", '{"prompt": 5}', "5 is not a prompt"),
        (".jsonl", '"\\ud83d"', "half of a Unicode character"),
        (".json", "[[1], [2, -100]]", "item 2: -100 is not a token id"),
        (".json", "[[1, true]]", "true is not a token id"),
        (".json", json.dumps([[ANSWER]]), "no user turn"),
        (".json", '[[{"role": "user", "content": " "}]]', "no user turn has text"),
        (".json", json.dumps([[USER, {"content": "a"}]]), "turn 2: .* no role"),
        (".json", '[[{"role": "user"}]]', "no content"),
        (".json", '[[{"role": "\\u001b[2J"}]]', r'unknown role "\\u001b'),
        (".json", '[[{"role": "user", "content": [{"type": "image", "value": "a"}]}]]', "not text"),
        pytest.param(".json", "[" * 100_000, "nests too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, suffix, text, message):
    with pytest.raises(UsageError, match=rf"prompts\{suffix}.*{message}"):
        load(suffix, text)


@pytest.fixture
def load_table(tmp_path):
    def load(**columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "prompts.parquet")
        return load_prompts(str(tmp_path / "prompts.parquet"))

    return load


def test_parquet_holds_every_kind_of_prompt(load_table):
    assert load_table(
        Question=["Why?", None, None],
        prompt=[None, [USER, ANSWER], None],
        input_ids=[None, None, [1, 2]],
        reward=[0.0, 1.0, 0.5],
    ) == ["Why?", [USER], [1, 2]]


def test_bad_parquet_is_explained(load_table, monkeypatch):
    with pytest.raises(UsageError, match="row 2, prompt: the prompt is empty"):
        load_table(prompt=["a", None])
    with pytest.raises(UsageError, match=r'none of the fields \["answer"\]'):
        load_table(answer=["a"])
    monkeypatch.setattr(prompts, "MAX_BYTES", 2**20)
    with pytest.raises(UsageError, match="unpacks past the limit of 1 MiB"):
        load_table(prompt=["a" * 2000] * 1000)


@pytest.mark.skipif("CERTIFY_TEST_INPUTS" not in os.environ, reason="needs CERTIFY_TEST_INPUTS")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("chat_messages_parts_20.jsonl", list),
        ("gsm8k_test_20.jsonl", str),
        ("prompts_20.csv", str),
        ("sharegpt_20.json", list),
    ],
)
def test_real_data_sets_are_read_whole(name, kind):
    found = load_prompts(str(Path(os.environ["CERTIFY_TEST_INPUTS"], "prompts", name)))
    assert [type(prompt) for prompt in found] == [kind] * 20


@pytest.mark.parametrize("between", [", ", "\n "])
def test_a_chat_as_pandas_writes_it_is_not_taken_for_text(load, between):
    assert load(".csv", f'prompt\n"[{USER}{between}{ANSWER}]"') == [[USER]]
    with pytest.raises(UsageError, match="line 2: prompt starts as a chat"):
        load(".csv", f'prompt\n"[{USER}{between}..."')
