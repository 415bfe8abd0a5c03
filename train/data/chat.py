"""Renders a conversation with a tokenizer's chat template, and finds what the assistant says in the text."""

import copy
import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]
"""A start and an end, in characters."""

_ANSWERS = ("First reply", "Second reply")
_SAMPLE = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": _ANSWERS[0]},
    {"role": "user", "content": "Second question"},
    {"role": "assistant", "content": _ANSWERS[1]},
]
_LAST_WORD = re.compile("[A-Za-z0-9]+")
"""For text that is reversed."""


class TemplateError(Exception):
    """The template cannot be applied to a conversation."""


class ChatTemplate:
    """An answer runs from the end of the generation prompt through the token that ends the turn.

    That is what the model has to generate. Few templates mark it, so it is found by rendering the
    conversation up to the turn, and through it.
    """

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        without, with_prompt = (self.render(_SAMPLE[:1], None, prompts) for prompts in (False, True))
        self._header = with_prompt[_shared(without, with_prompt) :]
        # Some templates end the last turn with another token than the earlier ones.
        sample = self.render(_SAMPLE, None)
        added = sorted(filter(str.strip, pretrained.get_added_vocab()), key=len, reverse=True)
        followers = [sample.partition(answer)[2].lstrip() for answer in _ANSWERS]
        inner, last = ([token for token in added if text.startswith(token)][:1] for text in followers)
        # One token may end the answer, and the next one the turn.
        if inner and followers[0].startswith(both := f"{inner[0]}{pretrained.eos_token}"):
            inner.insert(0, both)
        self._in_header = [token for token in added if token in self._header]
        # If nothing closes the last answer, what follows an inner one is the next turn's header.
        self._closer = re.compile("|".join(map(re.escape, inner + last)) if last else "(?!)")
        self._turn_end = re.compile(rf"\s*(?:{self._closer.pattern})")

    def source(self, tools: list | None) -> str:
        return self._pretrained.get_chat_template(tools=tools)

    def marks_answers(self, tools: list | None) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source(tools)) is not None

    def render(self, messages: Sequence[Message], tools: list | None, prompts: bool = False) -> str:
        return self.apply(messages, tools, tokenize=False, add_generation_prompt=prompts)

    def apply(self, messages: Sequence[Message], tools: list | None, **options: Any) -> Any:
        try:
            return self._pretrained.apply_chat_template(list(messages), tools=tools, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(f"the chat template failed: {error}") from error

    def render_whole(self, messages: list[Message], tools: list | None) -> tuple[list[Message], str]:
        """The messages as the template takes them, and their text. Templates drop what they do not know."""
        text = self.render(messages, tools)
        # OpenAI's format has a call's arguments as JSON, which most templates would quote once more.
        if any(json.dumps(each, ensure_ascii=False) in text for each in _spelt_arguments(messages)):
            messages = list(map(_with_parsed_arguments, messages))
            text = self.render(messages, tools)
        for number, message in enumerate(messages, start=1):
            # Its last word survives trimming, quoting and the removal of reasoning.
            word = _LAST_WORD.search(message.get("content", "").rpartition("</think>")[2][::-1])
            if word and word[0][::-1] not in text:
                raise _left_out(f"message {number}, of the role {message['role']!r}")
        if any(message.get("tool_calls") for message in messages) and not self._has_calls(
            text, messages, tools
        ):
            raise _left_out("the tool calls")
        for name in (_function(tool).get("name") for tool in tools or ()):
            if isinstance(name, str) and name.isascii() and name not in text:
                raise _left_out(f"the tool {name!r}")
        return messages, text

    def _has_calls(self, text: str, messages: Sequence[Message], tools: list | None) -> bool:
        without = [{key: each[key] for key in each.keys() - {"tool_calls"}} for each in messages]
        try:
            return self.render(without, tools) != text
        except TemplateError:
            return True

    def answers(self, text: str, messages: Sequence[Message], tools: list | None) -> dict[int, Span]:
        """Where each of the assistant's messages, by its index, is in `text`, the rendered conversation."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [found.end() for found in re.finditer(re.escape(self._header), text)] if self._header else []
        # Where a message spells a header, they cannot be matched with the turns.
        headed = dict(zip(turns, starts, strict=True)) if len(starts) == len(turns) else {}
        return {
            turn: (turn in headed and self._verbatim(text, headed[turn], messages[turn]))
            or self._answer(text, messages, tools, turn)
            for turn in turns
        }

    def _verbatim(self, text: str, start: int, answer: Message) -> Span | None:
        """The usual case, which needs no more rendering: the header, the answer as it is, and a closer."""
        if not isinstance(content := answer.get("content"), str) or answer.get("tool_calls"):
            return None
        written = content if text.startswith(content, start) else content.strip()
        end = self._turn_end.match(text, start + len(written))
        return (start, end.end()) if end and text.startswith(written, start) else None

    def _answer(self, text: str, messages: Sequence[Message], tools: list | None, turn: int) -> Span:
        start = self._start(text, messages[:turn], tools)
        through = text if turn == len(messages) - 1 else self.render(messages[: turn + 1], tools)
        if start is not None and text.startswith(through):
            closers = list(self._closer.finditer(text, start, len(through)))
            return start, closers[-1].end() if closers else len(through)
        # The template rewrites a turn once another follows it, as by dropping its reasoning.
        if start is not None and not self._closer.search(str(messages[turn])):
            closer = self._closer.search(text, start)
            if closer and closer.start() < len(through):
                return start, closer.end()
        raise TemplateError(
            f"the chat template rewrites earlier text, so the bounds of message {turn + 1} cannot be found. "
            "Give the tokenizer a template with {% generation %} and {% endgeneration %} around each answer."
        )

    def _start(self, text: str, earlier: Sequence[Message], tools: list | None) -> int | None:
        if not earlier:  # transformers renders no empty conversation
            before, header, _ = text.partition(self._header) if self._header else ("", "", "")
            return len(before + header) if header else None
        prompt = self.render(earlier, tools, prompts=True)
        if text.startswith(prompt):
            return len(prompt)
        # A generation prompt may go on, as into <think>, where a finished answer does not.
        start = _shared(prompt, text)
        for token in self._in_header:  # <think> and <tool_call> begin alike
            if 0 <= (begins := prompt.rfind(token)) < start < begins + len(token):
                start = begins
        return start if start > _shared(prompt, self.render(earlier, tools)) else None


def _left_out(what: str) -> TemplateError:
    return TemplateError(
        f"the chat template leaves out {what}, so the model would not see it. "
        "Remove it from the rows, or set data.tokenizer to one whose template writes it."
    )


def _function(item: Any) -> dict[str, Any]:
    """Of a tool or a call, which may or may not wrap it."""
    function = item.get("function", item) if isinstance(item, dict) else None
    return function if isinstance(function, dict) else {}


def _spelt_arguments(messages: Sequence[Message]) -> list[str]:
    lists = (calls for message in messages if isinstance(calls := message.get("tool_calls"), list))
    found = (_function(call).get("arguments") for calls in lists for call in calls)
    return [arguments for arguments in found if isinstance(arguments, str) and arguments]


def _with_parsed_arguments(message: Message) -> Message:
    message = copy.deepcopy(message)
    for function in map(_function, message.get("tool_calls") or ()):
        if isinstance(arguments := function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise TemplateError(f"a tool call's arguments are not JSON: {arguments[:50]!r}.") from None
    return message


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071
