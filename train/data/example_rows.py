"""Which columns make a row an example to fine-tune on, and what they must hold."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from .chat import Message
from .config import SourceConfig
from .errors import DataError
from .readers import PlainText, Row

TOOLS = "tools"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list | None
    counted: list[int]
    """The indices of the messages that count in the loss."""


class Completion(NamedTuple):
    prompt: str
    completion: str


def example_columns(config: SourceConfig, present: Collection[str], place: str = "") -> list[str]:
    """The messages' column, or the prompt's and the completion's; then any tools'. Empty for text."""
    if config.messages_column:
        names = [config.messages_column]
    elif config.prompt_column or config.completion_column:
        names = [config.prompt_column or "prompt", config.completion_column or "completion"]
    elif config.text_column != "text" or "text" in present:
        return []
    elif "messages" in present:
        names = ["messages"]
    elif "prompt" in present and "completion" in present:
        names = ["prompt", "completion"]
    else:
        return []
    if missing := [name for name in names if name not in present]:
        raise DataError(
            f"{place}: no column {missing[0]!r}, only {list(present)}. "
            "Set data.messages_column, or data.prompt_column and data.completion_column."
        )
    return names + [TOOLS] * (TOOLS in present and TOOLS not in names)


def is_example(config: SourceConfig, item: Row | PlainText) -> bool:
    if isinstance(item, Row):
        return bool(example_columns(config, item.fields))
    if config.example_settings():
        raise DataError(f"{item.origin} is plain text, with no columns to take examples from.")
    return False


def of_one_kind(config: SourceConfig, items: Iterable[Row | PlainText]) -> Iterator[Row | PlainText]:
    """Refuses text among examples, and examples among text."""
    kinds = set()
    for item in items:
        kinds.add(is_example(config, item))
        if len(kinds) > 1:
            place = f"{item.origin}, {item.position}" if isinstance(item, Row) else item.origin
            raise DataError(
                f"{place}: this source holds both text and examples to fine-tune on. "
                "Give each its own entry in data.sources, or leave one out with data.exclude."
            )
        yield item


def read_example(row: Row) -> Conversation | Completion | None:
    """Of the columns that `example_columns` picked. None if the row holds no answer."""
    *prompt, answer = (value for name, value in row.fields.items() if name != TOOLS)
    if answer is None or answer == [] or (isinstance(answer, str) and not answer.strip()):
        return None
    if prompt and isinstance(answer, str) and isinstance(prompt[0], str | None):
        return Completion(prompt[0] or "", answer)
    if prompt and not (isinstance(answer, list) and isinstance(prompt[0], list)):
        kinds = " and ".join(type(value).__name__ for value in (prompt[0], answer))
        raise row.error(f"prompt and completion must both be text, or both lists of messages, not {kinds}.")
    earlier = prompt[0] if prompt else []
    listed = earlier + _list(row, answer, "messages")
    messages = [_message(row, message, number) for number, message in enumerate(listed, start=1)]
    counted = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index >= len(earlier) and message.get("weight", 1)
    ]
    return Conversation(messages, _list(row, row.fields.get(TOOLS) or [], TOOLS) or None, counted)


def _list(row: Row, value: Any, what: str) -> list:
    """A cell of a CSV file, and many a Parquet column, holds its list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise row.error(f"the {what} are text, and not a list in JSON.") from None
    if not isinstance(value, list):
        raise row.error(f"the {what} must be a list, not {type(value).__name__}.")
    return value


def _message(row: Row, message: Any, number: int) -> Message:
    if not isinstance(message, dict):
        raise row.error(f"message {number} must be an object, not {type(message).__name__}.")
    # A table gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in message.items() if value is not None}
    has_content = isinstance(message.get("content"), str | list)
    if not isinstance(message.get("role"), str) or not (has_content or message.get("tool_calls")):
        found = {key: type(value).__name__ for key, value in message.items()}
        raise row.error(f"message {number} needs a 'role' and a 'content' of text, and has {found}.")
    if message.get("weight", 1) not in (0, 1):
        raise row.error(f"message {number} has the weight {message['weight']!r}. It must be 0 or 1.")
    return message
