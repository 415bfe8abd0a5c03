"""Turns rows and texts into documents of tokens."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .background import read_ahead
from .errors import DataError
from .index import Run
from .readers import PASSAGE_CHARACTERS, PlainText, Row, cell_as_list
from .tokenizer import Tokenizer

IDS, ATTENTION_MASK, LABELS = "input_ids", "attention_mask", "labels"
_LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
_REMEDY = " To fine-tune, give the messages, or the prompts and completions."
_BATCH_CHARACTERS = 1 << 22
_BATCH_PASSAGES = 1 << 13


class Passage(NamedTuple):
    """A document, or a piece of a long one. Ids are taken as they are, with no special token added."""

    content: str | np.ndarray
    origin: str
    starts_document: bool = True
    ends_document: bool = True


def pick_columns(column: str, present: Sequence[str], place: str) -> list[str]:
    """The column that holds the document, then any that qualify it."""
    if column == "text" and column not in present and IDS in present:
        column = IDS
    if column not in present:
        raise DataError(
            f"{place}: no column {column!r}, only {list(present)}. "
            "Set data.text_column, or leave a file that is no data out with data.exclude. To fine-tune, set "
            "data.messages_column, or data.prompt_column and data.completion_column."
        )
    qualifiers = (ATTENTION_MASK, LABELS, *_LOSS_MASKS) if column == IDS else ()
    return [column, *(name for name in qualifiers if name in present)]


def refuse_ids_as_text(first: Row | PlainText) -> None:
    """A CSV file has no types, so only the column's name can say that it holds ids."""
    if isinstance(first, Row) and not holds_ids(first):
        column, value = next(iter(first.fields.items()))
        if column != "text" and re.match(r"\[\s*(\d+,?\s+){3}[\d,.\s]*\]\Z", str(value)):
            raise first.error(f"column {column!r} holds ids written out as text. Rename it to {IDS}.")


def holds_ids(item: Row | PlainText) -> bool:
    if isinstance(item, PlainText):
        return False
    column, value = next(iter(item.fields.items()))
    return column == IDS or (column != "text" and isinstance(value, list))


def passages(item: Row | PlainText) -> Iterator[Passage]:
    """One row or file is one document. If it is null or blank, there is no passage."""
    if isinstance(item, PlainText):
        yield from _split_document(item.chunks, item.origin)
        return
    column, value = next(iter(item.fields.items()))
    if value is None:
        return
    if isinstance(value, str) and column != IDS:
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise item.error(f"{value[error.start]!r} is half of a surrogate pair, not text.") from error
        if len(value) > PASSAGE_CHARACTERS:
            starts = range(0, len(value), PASSAGE_CHARACTERS)
            yield from _split_document((value[at : at + PASSAGE_CHARACTERS] for at in starts), item.origin)
        elif value and not value.isspace():
            yield Passage(value, item.origin)
    elif holds_ids(item):
        if value != "" and len(ids := _row_ids(item, column)):
            yield Passage(ids, item.origin)
    else:
        raise item.error(f"column {column!r} holds {type(value).__name__}, not text.")


def encode(items: Iterable[Row | PlainText], tokenizer: Tokenizer) -> Iterator[Run]:
    """Packs documents end to end. The next batch is read while the tokenizer works on this one."""
    opening = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], dtype=np.uint32)
    closing = np.array([tokenizer.eos_id], dtype=np.uint32)
    for batch, skipped in read_ahead(_batches(items), depth=1):
        if skipped:
            yield Run("", closing[:0], [], skipped)
        texts = [passage.content for passage in batch if isinstance(passage.content, str)]
        encoded = iter(tokenizer.encode(texts) if texts else ())
        for origin, group in itertools.groupby(batch, key=lambda passage: passage.origin):
            parts, ends, length = [], [], 0
            for content, _, starts_document, ends_document in group:
                is_text = isinstance(content, str)
                if is_text and starts_document and len(opening):
                    parts.append(opening)
                    length += 1
                parts.append(next(encoded) if isinstance(content, str) else content)
                length += len(parts[-1])
                if is_text and ends_document:
                    parts.append(closing)
                    length += 1
                if ends_document:
                    ends.append(length)
            yield Run(origin, np.concatenate(parts), ends)


def _row_ids(row: Row, column: str) -> np.ndarray:
    """Without the padding, where a mask marks it."""
    fields = {name: cell_as_list(value) for name, value in row.fields.items()}

    def integers(name: str) -> np.ndarray:
        values = fields[name]
        if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
            is_chat = isinstance(values, list) and dict in map(type, values)
            remedy = " For conversations, set data.messages_column." * is_chat
            raise row.error(f"column {name!r} is not a flat list of whole numbers.{remedy}")
        if len(values) != len(fields[column]):
            raise row.error(f"{name!r} and {column!r} differ in length.")
        try:
            return np.array(values, dtype=np.int64)
        except OverflowError as error:
            raise row.error(f"column {name!r} holds a number too large for a token.") from error

    ids = integers(column)
    kept = slice(None) if fields.get(ATTENTION_MASK) is None else integers(ATTENTION_MASK) != 0
    ids = ids[kept]
    for name in _LOSS_MASKS:
        if fields.get(name) is not None and not integers(name)[kept].all():
            raise row.error(f"{name!r} leaves tokens out, and every token would count in the loss.{_REMEDY}")
    has_labels = isinstance(fields.get(LABELS), list)  # A single label is a class.
    if has_labels and not np.array_equal(integers(LABELS)[kept], ids):
        raise row.error(
            f"{LABELS!r} differs from {column!r}, and every token would count in the loss.{_REMEDY}"
        )
    return ids


def _batches(items: Iterable[Row | PlainText]) -> Iterator[tuple[list[Passage], int]]:
    """Passages, and how many items among them had none."""
    batch, characters, skipped = [], 0, 0
    for item in items:
        passage = None
        for passage in passages(item):
            batch.append(passage)
            characters += len(passage.content) * (1 if isinstance(passage.content, str) else 4)
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
                yield batch, skipped
                batch, characters, skipped = [], 0, 0
        skipped += passage is None
    yield batch, skipped


def _split_document(chunks: Iterable[str], origin: str) -> Iterator[Passage]:
    """Cuts before a space that follows a word, where tokenizers split anyway."""
    pending, started = "", False
    for chunk in chunks:
        if pending:
            cut = len(pending[: max(pending.rfind(" "), 0)].rstrip(" "))
            while cut and pending[cut - 1].isspace():  # an indent: the run of white space must stay whole
                cut = max(pending.rfind(" ", 0, cut), 0)
            cut = cut or len(pending)
            yield Passage(pending[:cut], origin, not started, False)
            pending, started = pending[cut:], True
        pending += chunk
    if started or pending.strip():
        yield Passage(pending, origin, not started, True)
