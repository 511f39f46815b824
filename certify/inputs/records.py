"""The prompt in one record of a data set, whatever the file's format."""

import re
from collections.abc import Iterable
from typing import Any

from certify.core.errors import UsageError
from certify.core.wording import shown
from certify.protocol import Prompt

# In order of preference: the more exact form of a prompt comes first.
TOKEN_FIELDS = ("prompt_token_ids", "prompt_ids", "input_ids", "token_ids")
CHAT_FIELDS = ("messages", "conversations", "conversation")
FIELDS = (*TOKEN_FIELDS, *CHAT_FIELDS, "prompt", "question", "problem", "text")
DELIMITERS = ",;\t|"  # Between the fields of a table's header.

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


def field_name(name: str) -> str:
    """`Input IDs` and `input_ids` are the same field."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def no_field_error(place: str, found: Iterable[str]) -> UsageError:
    return UsageError(
        f"{place}: none of the fields {shown(list(found))} holds a prompt. "
        f"Name one of them: {', '.join(FIELDS)}."
    )


def to_prompt(record: Any, place: str) -> Prompt:
    """Text, a chat or token ids, given bare or under one of `FIELDS`."""
    if not isinstance(record, dict):
        return _from_value(record, place)
    present = [(name, value) for name in FIELDS for value in _values(record, name, place)]
    if not present:
        raise no_field_error(place, record)
    # A table that mixes forms leaves the unused fields of a row empty.
    name, value = next((item for item in present if item[1] not in (None, "", [])), present[0])
    if value and name in (*TOKEN_FIELDS, *CHAT_FIELDS) and not isinstance(value, list):
        raise UsageError(f"{place}: {name} is {shown(value)}. Write it as a JSON list.")
    return _from_value(value, f"{place}, {name}")


def _values(record: dict[str, Any], name: str, place: str) -> list[Any]:
    """The value of a field in any spelling, as a list of one or none."""
    values = [value for key, value in record.items() if field_name(key) == name]
    if len(values) > 1:
        raise UsageError(f"{place}: {len(values)} fields are named {name}. Keep one.")
    return values


def _first(record: dict[str, Any], names: Iterable[str], place: str) -> Any:
    values = (value for name in names for value in _values(record, name, place))
    return next((value for value in values if value is not None), None)


def _from_value(value: Any, place: str) -> Prompt:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise UsageError(f"{place}: the prompt is empty. Fill it in, or remove the record.")
    if isinstance(value, str):
        return _text(value, place)
    if isinstance(value, list):
        return _chat(value, place) if isinstance(value[0], dict) else _token_ids(value, place)
    raise UsageError(
        f"{place}: {shown(value)} is not a prompt. Use text, a list of chat turns or token ids."
    )


def _text(text: str, place: str) -> str:
    if half := re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{place}: {shown(half[0])} is half of a Unicode character. Remove it.")
    return text


def _token_ids(values: list[Any], place: str) -> list[int]:
    for value in values:
        if type(value) is not int or value < 0:
            raise UsageError(
                f"{place}: {shown(value)} is not a token id. Use whole numbers from 0, "
                'or chat turns such as {"role": "user", "content": "Hi"}.'
            )
    return values


def _chat(turns: list[Any], place: str) -> list[dict[str, str]]:
    # The model is to write the answer, so the recorded one is dropped, whatever it holds.
    places = [f"{place}, turn {number}" for number in range(1, len(turns) + 1)]
    roles = [_role(turn, at) for turn, at in zip(turns, places, strict=True)]
    while roles and roles[-1] == "assistant":
        roles.pop()
    chat = [
        {"role": role, "content": _content(turn, at)}
        for role, turn, at in zip(roles, turns, places, strict=False)
    ]
    if not any(turn["content"].strip() for turn in chat if turn["role"] == "user"):
        raise UsageError(f"{place}: no user turn has text. Add one, or remove the record.")
    return chat


def _role(turn: Any, place: str) -> str:
    role = _first(turn, ("role", "from"), place) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise UsageError(f"{place}: {shown(turn)} has no role. Give it `role` and `content`.")
    if field_name(role) not in _ROLES:
        raise UsageError(f"{place}: unknown role {shown(role)}. Use one of: {', '.join(_ROLES)}.")
    return _ROLES[field_name(role)]


def _content(turn: dict[str, Any], place: str) -> str:
    content = _first(turn, ("content", "value"), place)
    if content is None:
        raise UsageError(f"{place}: the turn has no content. Give it text, or remove the record.")
    parts = content if isinstance(content, list) else [content]
    return _text("".join(_part(part, place) for part in parts), place)


def _part(part: Any, place: str) -> str:
    text = part
    if isinstance(part, dict):
        kind = field_name(str(_first(part, ("type",), place) or "text"))
        if kind in ("text", "input_text", "output_text"):
            text = _first(part, ("text", "value"), place)
    if not isinstance(text, str):
        raise UsageError(f"{place}: {shown(part)} is not text. Use prompts with text alone.")
    return text
