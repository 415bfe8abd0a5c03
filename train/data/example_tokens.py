"""Turns examples into the ids that transformers gives, each marked as counting in the loss or not."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .background import read_ahead
from .chat import ChatTemplate, Span, TemplateError
from .example_rows import Completion, Conversation, read_example
from .readers import Row
from .tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")
_BATCH_CHARACTERS = 1 << 19
_BATCH_ROWS = 1 << 10


class Example(NamedTuple):
    origin: str
    ids: np.ndarray
    counted: np.ndarray
    """For each id, whether predicting it counts in the loss."""


class _Text(NamedTuple):
    row: Row
    example: Conversation | Completion
    text: str
    answers: list[Span] | None
    """None if the template marks them itself."""


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._pretrained = tokenizer, tokenizer.pretrained

    def encode(self, rows: Iterable[Row]) -> Iterator[list[Example | None]]:
        """None stands for a row with nothing to count. Rows are rendered while the tokenizer works."""
        for batch in read_ahead(self._batches(rows), depth=1):
            texts = [text for text in batch if text]
            examples = map(self._example, texts, self._tokenise([each.text for each in texts]))
            yield [*examples, *[None] * (len(batch) - len(texts))]

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._tokenizer.chat_template:
            raise TemplateError(
                f"messages need a chat template, and the tokenizer {self._tokenizer.name!r} has none. "
                "Set data.tokenizer to one that has, such as that of the model's instruction-tuned version."
            )
        return ChatTemplate(self._pretrained)

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[_Text | None]]:
        batch, characters = [], 0
        for row in rows:
            batch.append(text := self._text(row))
            characters += len(text.text) if text else 0
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _text(self, row: Row) -> _Text | None:
        if (example := read_example(row)) is None:
            return None
        if self._pretrained is not None and not self._pretrained.is_fast:
            raise row.error("fine-tuning needs a tokenizer with a tokenizer.json, which locates its tokens.")
        try:
            if isinstance(example, Completion):
                text = example.prompt + example.completion
                rendered = _Text(row, example, text, [(len(example.prompt), len(text))])
            else:
                rendered = self._rendered(row, example)
            rendered.text.encode()
        except TemplateError as error:
            raise row.error(str(error)) from None
        except UnicodeEncodeError as error:
            raise row.error(f"{error.object[error.start]!r} is half of a surrogate pair, not text.") from None
        return None if rendered.answers == [] else rendered

    def _rendered(self, row: Row, conversation: Conversation) -> _Text:
        template, (messages, tools, counted) = self._template, conversation
        roles = [message["role"] for message in messages]
        for role in roles:
            # An answer under another name would be passed over.
            if role not in _ROLES and not any(q + role + q in template.source(tools) for q in "'\""):
                raise row.error(f"unknown role {role!r}. Use one of {', '.join(_ROLES)}.")
        messages, text = template.render_whole(messages, tools)
        conversation = conversation._replace(messages=messages)
        if counted and len(counted) == roles.count("assistant") and template.marks_answers(tools):
            return _Text(row, conversation, text, None)
        answers = template.answers(text, messages, tools)
        return _Text(row, conversation, text, [answers[turn] for turn in counted])

    def _tokenise(self, texts: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and for each id the start and the end of its characters."""
        if self._pretrained is None:
            for ids in self._tokenizer.encode(texts):
                ends = np.cumsum(ids & 0xC0 != 0x80)  # Other bytes continue a character.
                yield ids, np.stack([ends - 1, ends], axis=1)
        elif texts:
            found = self._pretrained(
                texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            for ids, offsets in zip(found["input_ids"], found["offset_mapping"], strict=True):
                flat = np.fromiter(itertools.chain.from_iterable(offsets), np.int64)
                yield np.array(ids, np.uint32), flat.reshape(-1, 2)

    def _example(self, text: _Text, tokens: tuple[np.ndarray, np.ndarray]) -> Example | None:
        (row, example, _, answers), (ids, offsets) = text, tokens
        counted = np.zeros(len(ids), bool)
        for start, end in answers or ():
            # A token that straddles a prompt and its answer is the model's to predict.
            counted[np.searchsorted(offsets[:, 1], start, "right") : np.searchsorted(offsets[:, 0], end)] = (
                True
            )
        if isinstance(example, Completion):
            ids, counted = self._as_document(ids, counted)
        elif answers is None:
            marked = self._template.apply(*example[:2], return_dict=True, return_assistant_tokens_mask=True)
            counted = np.array(marked["assistant_masks"], bool)
        if isinstance(example, Conversation) and getattr(self._pretrained, "sanitize_control_tokens", False):
            theirs = self._template.apply(*example[:2], return_dict=False)
            if theirs != ids.tolist():
                raise row.error("a message spells a special token, which this tokenizer keeps out of chats.")
        counted[:1] = False  # Nothing predicts the first token.
        return Example(row.origin, ids, counted) if counted.any() else None

    def _as_document(self, ids: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the tokenizer's opening and closing tokens, unless the text spells them."""
        bos, eos = self._tokenizer.bos_id, self._tokenizer.eos_id
        if bos is not None and ids[:1].tolist() != [bos]:
            ids, counted = np.insert(ids, 0, bos), np.insert(counted, 0, False)
        if ids[-1:].tolist() != [eos]:
            ids, counted = np.append(ids, eos), np.append(counted, True)
        return ids, counted
