"""Which columns make a row an example to fine-tune on, and what they must hold."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from .chat import Message
from .config import SourceConfig
from .documents import IDS
from .errors import DataError
from .readers import PlainText, Row, cell_as_list

TOOLS, SYSTEM = _CONTEXT = "tools", "system"
_BESIDE_TEXT: dict[tuple[str, ...], str] = {
    ("messages",): "--data.messages_column messages",
    ("prompt", "completion"): "--data.prompt_column prompt",
    (IDS,): f"--data.text_column {IDS}",
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list | None
    counted: list[int]
    """The indices of the messages that count in the loss."""


class Completion(NamedTuple):
    prompt: str
    completion: str


def example_columns(config: SourceConfig, present: Collection[str], place: str = "") -> list[str]:
    """The messages' column, or the prompt's and the completion's; then those of context. Empty for text."""
    if config.messages_column:
        names = [config.messages_column]
    elif config.prompt_column or config.completion_column:
        names = [config.prompt_column or "prompt", config.completion_column or "completion"]
    elif config.names_text_column and (config.text_column != "text" or "text" in present):
        return []
    elif "text" in present:
        _refuse_two_readings(present, place)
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
    return names + [name for name in _CONTEXT if name in present and name not in names]


def _refuse_two_readings(present: Collection[str], place: str) -> None:
    for names, flag in _BESIDE_TEXT.items():
        if all(name in present for name in names):
            raise DataError(
                f"{place}: there is 'text', and also {' with '.join(map(repr, names))}. "
                f"Choose one: pass --data.text_column text, or {flag}."
            )


def is_example(config: SourceConfig, item: Row | PlainText) -> bool:
    if isinstance(item, Row):
        return bool(example_columns(config, item.fields))
    if config.example_settings():
        raise DataError(f"{item.origin} is plain text, with no columns to take examples from.")
    return False


def of_one_kind(config: SourceConfig, items: Iterable[Row | PlainText]) -> Iterator[Row | PlainText]:
    """Refuses text among examples, and examples among text."""
    kinds = set()
    columns: Iterable[str] = ()
    for item in items:
        if isinstance(item, PlainText) or item.fields.keys() != columns:
            kinds.add(is_example(config, item))
            columns = item.fields.keys() if isinstance(item, Row) else ()
        if len(kinds) > 1:
            place = f"{item.origin}, {item.position}" if isinstance(item, Row) else item.origin
            raise DataError(
                f"{place}: this source holds both text and examples to fine-tune on. "
                "Give each its own entry in data.sources, or leave one out with data.exclude."
            )
        yield item


def read_example(row: Row) -> Conversation | Completion | None:
    """Of the columns that `example_columns` picked. None if the row holds no answer."""
    context = {name: value for name, value in list(row.fields.items())[1:] if name in _CONTEXT}
    *prompt, answer = (value for name, value in row.fields.items() if name not in context)
    if answer is None or answer == [] or _is_blank(answer):
        return None
    earlier = []
    if prompt and all(_spells_messages(each) for each in (*prompt, answer)):
        earlier = _list(row, prompt[0], "prompt's messages")
    elif prompt and isinstance(answer, str) and isinstance(prompt[0], str | None):
        return Completion(prompt[0] or "", answer)
    elif prompt and isinstance(answer, list) and isinstance(prompt[0], list):
        earlier = prompt[0]
    elif prompt:
        kinds = " and ".join(type(value).__name__ for value in (prompt[0], answer))
        raise row.error(f"prompt and completion must both be text, or both lists of messages, not {kinds}.")
    listed = earlier + _list(row, answer, "messages")
    messages = [_message(row, message, number) for number, message in enumerate(listed, start=1)]
    opening = _opening(row, context.get(SYSTEM), messages)
    counted = [
        len(opening) + index
        for index, message in enumerate(messages)
        if index >= len(earlier) and _is_answer(message)
    ]
    return Conversation(opening + messages, _list(row, context.get(TOOLS) or [], TOOLS) or None, counted)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _spells_messages(value: Any) -> bool:
    return isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", value) is not None


def _is_answer(message: Message) -> bool:
    """An empty one would teach the model to say nothing."""
    says_something = not _is_blank(message.get("content", "")) or message.get("tool_calls")
    is_wanted = message.get("weight", 1) and message.get("train", True)
    return bool(message["role"] == "assistant" and is_wanted and says_something)


def _opening(row: Row, system: Any, messages: list[Message]) -> list[Message]:
    """The message that a `system` column stands for, unless the conversation has its own."""
    if not system or _is_blank(system) or any(message["role"] == SYSTEM for message in messages):
        return []
    if not isinstance(system, str):
        raise row.error(f"column {SYSTEM!r} holds {type(system).__name__}, not text.")
    return [{"role": SYSTEM, "content": system}]


def _list(row: Row, value: Any, what: str) -> list:
    """A cell of a CSV file, and many a Parquet column, holds its list as text."""
    if isinstance(value := cell_as_list(value), str):
        raise row.error(f"the {what} are text, and not a list in JSON.")
    if not isinstance(value, list):
        raise row.error(f"the {what} must be a list, not {type(value).__name__}.")
    return value


def _message(row: Row, message: Any, number: int) -> Message:
    if not isinstance(message, dict):
        raise row.error(f"message {number} must be an object, not {type(message).__name__}.")
    # JSON Lines that were exported from a table keep its nulls.
    message = {key: value for key, value in message.items() if value is not None}
    if message == {"role": "assistant"}:
        message["content"] = ""
    if isinstance(parts := message.get("content"), list):
        # Most templates would print the list itself, or nothing.
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise row.error(f"message {number} has a part that is not text.")
        message["content"] = "".join(part["text"] for part in parts)
    content = message.get("content", "" if message.get("tool_calls") else None)
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        found = {key: type(value).__name__ for key, value in message.items()}
        raise row.error(f"message {number} needs a 'role' and a 'content' of text, and has {found}.")
    if message.get("weight", 1) not in (0, 1):
        raise row.error(f"message {number} has the weight {message['weight']!r}. It must be 0 or 1.")
    return message
