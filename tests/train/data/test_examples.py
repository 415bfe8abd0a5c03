"""Rows to fine-tune on, from the file to the batch."""

import csv
import itertools
import json
from collections import Counter

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8dist_train.batch import NOT_COUNTED
from fp8dist_train.data import Batches, DataConfig, DataError, SourceConfig, prepare
from fp8dist_train.data.example_tokens import ExampleEncoder
from fp8dist_train.data.readers import Row
from fp8dist_train.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer

from .chats import TEMPLATES, as_transformers_labels, chat, make_tokenizer, some_chats, write_rows
from .conftest import all_tokens

CLOSERS = {"no header": "</s>", "plain words": "\n\n", "closes twice": "<|end|></s>"}


@pytest.fixture(scope="module")
def pretrained():
    return make_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    make_tokenizer().save_pretrained(path)
    return str(path)


def encoded(pretrained, template="headers", **fields):
    """The ids, and the text of each stretch that counts."""
    pretrained.chat_template = TEMPLATES.get(template, template)
    ((example,),) = ExampleEncoder(HuggingFaceTokenizer("t", pretrained)).encode(
        [Row(fields, "'f'", "line 1")]
    )
    stretches = itertools.groupby(zip(example.ids.tolist(), example.counted, strict=True), key=lambda x: x[1])
    return example.ids.tolist(), [
        pretrained.decode([i for i, _ in run]) for counts, run in stretches if counts
    ]


def calling(arguments):
    return [*chat("q"), chat("q", "")[1] | {"tool_calls": [{"name": "f", "arguments": arguments}]}]


def batches(corpus, seq_len=128, global_batch=1, **options):
    options = {"seed": 0, "dp_rank": 0, "dp_size": 1, "vocab_size": 320} | options
    return Batches(corpus, seq_len=seq_len, global_batch=global_batch, **options)


def documents_of(batch):
    """Each as its tokens and its labels, without those in which nothing counts."""
    sizes = [size for row in batch.documents for size in row]
    pairs = zip(batch.tokens.flatten().split(sizes), batch.labels.flatten().split(sizes), strict=True)
    return [(tuple(t.tolist()), tuple(labels.tolist())) for t, labels in pairs if labels.max() != NOT_COUNTED]


# A message may repeat the others, or spell the template's own words.
phrases = st.sampled_from(
    ["yes", "the text", "é😀", "assistant", "user:\nyes", "a\nassistant:\nb", "x<|start|>assistant\ny"]
)


@settings(max_examples=12)
@given(st.lists(phrases, min_size=2, max_size=6))
@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "moves the system"])
def test_the_ids_are_those_of_transformers_and_only_answers_count(pretrained, template, contents):
    ids, counted = encoded(pretrained, template, messages=chat(*contents))
    assert ids == pretrained.apply_chat_template(chat(*contents), return_dict=False)
    assert counted == [answer + CLOSERS.get(template, "<|end|>") for answer in contents[1::2]]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("trimming", chat("q", " a \n"), ["a<|end|>"]),
        ("headers", chat("q", " a "), [" a <|end|>"]),
        ("headers", chat("q", " ", "r", None, "s", "a"), ["a<|end|>"]),
        ("headers", chat("q", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), ["ab<|end|>"]),
        ("drops reasoning", chat("q", "a", "r", "b"), ["a<|end|>", "b<|end|>"]),
        ("headers", calling('{"x": 1}'), ['[{"name": "f", "arguments": {"x": 1}}]<|end|>']),
        ("headers", chat("q", "a<|end|>b", "r", "c"), ["a<|end|>b<|end|>", "c<|end|>"]),
        ("headers", chat("q", "a", "r", "b")[1:], ["a<|end|>", "b<|end|>"]),
        ("headers", [*chat("q", "a"), chat("q", "b")[1]], ["a<|end|>", "b<|end|>"]),
        ("tagged", [*chat("q"), chat("q", "a")[1] | {"weight": 0}, *chat("r", "b")], ["b<|end|>"]),
        ("tagged", [*chat("q"), chat("q", "a")[1] | {"train": False}, *chat("r", "b")], ["b<|end|>"]),
        (
            "drops reasoning",
            chat("q", "<think>x</think>a", "r", "<think>y</think>b"),
            ["a<|end|>", "y</think>b<|end|>"],
        ),
        (
            "headers",
            [
                *chat("q"),
                {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
                {"role": "tool", "content": "7"},
                {"role": "assistant", "content": "a"},
            ],
            ['[{"name": "f"}]<|end|>', "a<|end|>"],
        ),
    ],
)
def test_unusual_conversations(pretrained, template, messages, expected):
    assert encoded(pretrained, template, messages=messages)[1] == expected


def test_tools_reach_the_template(pretrained):
    ids, counted = encoded(pretrained, messages=chat("q", "a"), tools='[{"name": "f"}]')
    assert ids == pretrained.apply_chat_template(chat("q", "a"), tools=[{"name": "f"}], return_dict=False)
    assert counted == ["a<|end|>"]


@pytest.mark.parametrize(
    ("template", "fields", "what"),
    [
        ("trimming", {"messages": calling({})}, "the tool calls"),
        (
            "trimming",
            {"messages": chat("q", "a"), "tools": [{"function": {"name": "look"}}]},
            "the tool 'look'",
        ),
        (
            TEMPLATES["trimming"].replace("in messages", "in messages if m.role != 'system'"),
            {"messages": chat("q", "a"), "system": "Be rude."},
            "message 1",
        ),
    ],
)
def test_what_a_template_drops_is_refused(pretrained, template, fields, what):
    with pytest.raises(DataError, match=f"line 1: the chat template leaves out {what}"):
        encoded(pretrained, template, **fields)


def test_an_answer_that_begins_like_the_generation_prompt_counts_whole():
    pretrained = make_tokenizer()
    pretrained.add_tokens(["<think>"])
    assert encoded(pretrained, "drops reasoning", messages=chat("q", "<table>"))[1] == ["<table><|end|>"]


def test_the_last_turn_may_end_with_a_shorter_token(pretrained):
    template = TEMPLATES["drops reasoning"].replace(
        "<|end|>\n", "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    )
    assert encoded(pretrained, template, messages=chat("q", "a", "r", "b"))[1] == ["a<|end|>", "b</s>"]


def test_a_system_column_opens_the_conversation(pretrained):
    messages = [{"role": "system", "content": "Be rude."}, *chat("q", "a")]
    expected = (
        pretrained.apply_chat_template(messages, chat_template=TEMPLATES["headers"], return_dict=False),
        ["a<|end|>"],
    )
    assert encoded(pretrained, messages=messages[1:], system="Be rude.") == expected
    assert encoded(pretrained, messages=messages, system="Be rude.") == expected


@pytest.mark.parametrize("mixed_types", [None, "use_json"])
def test_tables_give_tool_calls_as_they_were_written(tmp_path, prepared, folder, mixed_types):
    rows = [{"messages": calling(arguments)} for arguments in ({"x": 1}, {"y": "b"})]
    clean = prepared(write_rows(tmp_path / "clean.jsonl", rows), tokenizer=folder)
    table = datasets.Dataset.from_list(rows, on_mixed_types=mixed_types)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        assert prepared(tmp_path / name, tokenizer=folder).fingerprint == clean.fingerprint


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_cells_that_spell_messages_are_not_taken_for_text(tmp_path, prepared, folder, spell):
    messages = chat("q", "it's")
    clean = prepared(write_rows(tmp_path / "clean.jsonl", [{"messages": messages}]), tokenizer=folder)
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], [spell(messages[:1]), spell(messages[1:])]])
    assert prepared(tmp_path / "a.csv", tokenizer=folder).fingerprint == clean.fingerprint


def test_answers_that_cannot_be_located_are_refused(pretrained):
    messages = [{"role": "system", "content": "Be brief."}, *chat("q", "a", "r", "b")]
    with pytest.raises(DataError, match=r"line 1: .* message 3 cannot be found.*generation"):
        encoded(pretrained, "moves the system", messages=messages)


@pytest.mark.parametrize("template", ["headers", "tagged"])
def test_of_a_prompt_of_messages_nothing_counts(pretrained, template):
    messages = chat("q", "a", "r", "b")
    ids, counted = encoded(pretrained, template, prompt=messages[:3], completion=messages[3:])
    assert ids == pretrained.apply_chat_template(messages, return_dict=False)
    assert counted == ["b<|end|>"]


def test_a_prompt_and_its_completion_are_one_document():
    pretrained = make_tokenizer(adds_bos=True)
    expected = pretrained.encode("Wrap the text</s>")
    assert encoded(pretrained, prompt="Wrap", completion=" the text") == (expected, [" the text</s>"])
    assert encoded(pretrained, prompt="<s>Wrap", completion=" the text</s>")[0] == expected
    assert encoded(pretrained, prompt="Wrap t", completion="he text") == (expected, [" the text</s>"])


def test_bytes_take_prompts_and_completions():
    ((example,),) = ExampleEncoder(ByteTokenizer()).encode([Row({"prompt": "é?", "completion": "ü"}, "", "")])
    assert example.ids.tolist() == [*"é?ü".encode(), 256]
    assert example.counted.tolist() == [False] * 3 + [True] * 3


def test_every_format_gives_the_same_examples(tmp_path, prepared, folder):
    rows = [{"messages": messages, "id": index} for index, messages in enumerate(some_chats(5))]
    clean = prepared(write_rows(tmp_path / "clean.jsonl", rows), tokenizer=folder)
    gaps = [{"messages": None, "id": 0}, *rows, {"messages": [], "id": 0}, {"messages": chat("q"), "id": 0}]
    table = datasets.Dataset.from_list(gaps)
    table.to_parquet(tmp_path / "gaps.parquet")
    table.save_to_disk(tmp_path / "saved")
    with open(tmp_path / "gaps.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [
                ["id", "messages"],
                *([0, json.dumps(row["messages"]) if row["messages"] else ""] for row in gaps),
            ]
        )
    for name in ("gaps.parquet", "saved", "gaps.csv"):
        corpus = prepared(tmp_path / name, tokenizer=folder)
        assert corpus.fingerprint == clean.fingerprint
        assert "5 examples, 3 skipped rows" in corpus.describe([1])
    assert prepared(clean.training[0].folder, tokenizer=folder).fingerprint == clean.fingerprint


def test_a_setting_chooses_between_text_and_examples(tmp_path, prepared):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "t", "prompt": "q", "completion": "c"}])
    assert all_tokens(prepared(path, text_column="text").training[0]) == [*b"t", 256]
    assert all_tokens(prepared(sources=[{"path": path}], text_column="text").training[0]) == [*b"t", 256]
    assert all_tokens(prepared(path, prompt_column="prompt").training[0]) == [*b"qc", 256]
    for settings_ in ({"path": path}, {"sources": [{"path": path}]}):  # although its text is in the cache
        with pytest.raises(DataError, match="Choose one"):
            prepared(**settings_)


def test_what_counts_and_the_template_are_part_of_the_data(tmp_path, prepared):
    first, second = (
        prepared(write_rows(tmp_path / f"{prompt}.jsonl", [{"prompt": prompt, "completion": completion}]))
        for prompt, completion in (("a", "bc"), ("ab", "c"))
    )
    assert all_tokens(first.training[0]) == all_tokens(second.training[0])
    assert first.fingerprint != second.fingerprint

    path = write_rows(tmp_path / "chat.jsonl", [{"messages": chat("q", "a")}])
    for template in ("headers", "trimming", "headers"):
        (pretrained := make_tokenizer(TEMPLATES[template])).save_pretrained(tmp_path / "tokenizer")
        tokens = all_tokens(prepared(path, tokenizer=str(tmp_path / "tokenizer")).training[0])
        assert tokens == pretrained.apply_chat_template(chat("q", "a"), return_dict=False)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": [{"from": "human", "value": "q"}]}], "line 1: message 1 needs a 'role'"),
        ([{"messages": [{"role": "Assistant", "content": "a"}]}], "unknown role 'Assistant'"),
        ([{"messages": chat("q", 4)}], "message 2 needs .* 'content': 'int'"),
        ([{"messages": chat("q", "\ud83d")}], "surrogate"),
        ([{"messages": chat([{"type": "image"}], "a")}], "message 1 has a part that is not text"),
        ([{"messages": calling("{x")}], "arguments are not JSON"),
        ([{"text": "t", "messages": chat("q", "a")}], "--data.text_column text, or --data.messages_column"),
        ([{"text": "t", "input_ids": [1]}], "--data.text_column text, or --data.text_column input_ids"),
        ([{"input_ids": [1, 2], "completion_mask": [0, 1]}], "'completion_mask' leaves tokens out"),
        ([{"messages": [calling({})[1] | {"content": 4}]}], "message 1 needs .* 'content': 'int'"),
        ([{"messages": chat("q", "a"), "system": 7}], "'system' holds int"),
        ([{"messages": "hello"}], "not a list in JSON"),
        ([{"messages": chat("q")}], "No row .* to train on"),
        ([{"prompt": "q", "completion": 0}], "not str and int"),
        ([{"messages": chat("q", "a")}, {"text": "t"}], "line 2: .*data.sources"),
        ([{"text": "t"}, {"prompt": "q", "completion": "a"}], "line 2: .*data.sources"),
        ([{"question": "q", "answer": "a"}], "data.prompt_column"),
    ],
)
def test_bad_rows_are_refused(tmp_path, prepared, folder, rows, message):
    with pytest.raises(DataError, match=message):
        prepared(write_rows(tmp_path / "a.jsonl", rows), tokenizer=folder)


def test_messages_need_a_template(tmp_path, prepared):
    with pytest.raises(DataError, match="'bytes' has none"):
        prepared(write_rows(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}]))


def test_an_epoch_holds_each_example_once_and_whole(tmp_path, prepared, folder):
    chats = some_chats(60)
    corpus = prepared(
        write_rows(tmp_path / "a.jsonl", [{"messages": each} for each in chats]), tokenizer=folder
    )
    pretrained, expected = make_tokenizer(), Counter()
    for each in chats:
        ids, labels = as_transformers_labels(pretrained, each)
        expected[tuple(ids), (*labels[1:], NOT_COUNTED)] += 1

    size = batches(corpus, 256).samples
    epochs = [documents_of(batches(corpus, 256, size).at(step)) for step in (0, 1)]
    assert Counter(epochs[0]) == Counter(epochs[1]) == expected
    assert epochs[0] != epochs[1]
    halves = [documents_of(batches(corpus, 256, 4, dp_rank=rank, dp_size=2).at(0)) for rank in (0, 1)]
    assert halves[0] + halves[1] == documents_of(batches(corpus, 256, 4).at(0))
    unmasked = batches(corpus, 256, size, mask_documents=False).at(0)
    assert unmasked.documents is None
    assert unmasked.labels.equal(batches(corpus, 256, size).at(0).labels)


def test_long_examples_lose_their_end_and_the_log_says_so(tmp_path, prepared):
    pairs = [("ab", "cdefghij"), ("abcde", "f"), ("abcd", "e"), ("a", "bcd")]
    corpus = prepared(write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs]))
    feed = batches(corpus, 4, 3)
    _ = NOT_COUNTED
    labels = {(_, *b"cde"), (_, _, _, *b"e"), (*b"bcd", 256)}
    assert set(documents_of(feed.at(0))) == {(tuple(b"abcd"), each) for each in labels}
    assert (
        "3 of 4 are longer than training.seq_len (4), up to 11 tokens: 2 lose their end, and 1"
        in feed.describe()[0]
    )
    corpus = prepared(write_rows(tmp_path / "b.jsonl", [{"prompt": "abcde", "completion": "f"}]))
    with pytest.raises(DataError, match=r"Raise training\.seq_len"):
        batches(corpus, 4)


def test_validation_counts_each_example_once(tmp_path, prepared):
    training, held_out = (
        write_rows(tmp_path / f"{prompt}.jsonl", [{"prompt": prompt, "completion": c} for c in "vwxyz"])
        for prompt in "ab"
    )
    feed = batches(prepared(training, validation_path=held_out), 4, 4, split="validation")
    assert [batch.counted() for batch in feed.first(16)] == [8, 2]


@pytest.mark.parametrize("name", ["counted.table", "examples.table"])
def test_damage_is_noticed(tmp_path, prepared, name):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}])
    table = prepared(path).training[0].folder / name
    table.write_bytes(bytes(table.stat().st_size))
    with pytest.raises(DataError, match=f"damaged .{name}"):
        batches(prepared(path)).at(0)


@settings(max_examples=15)
@given(st.lists(st.text("ab", min_size=1, max_size=9), min_size=4, max_size=9), st.integers(1, 7))
def test_masked_text_is_cut_at_the_ends_of_its_documents(tmp_path_factory, texts, seq_len):
    folder = tmp_path_factory.mktemp("texts")
    path = write_rows(folder / "a.jsonl", [{"text": text} for text in texts])
    corpus = prepare(DataConfig(path=path, cache_dir=str(folder / "cache")))
    plain, masked = (batches(corpus, seq_len, 6, mask_documents=masks).at(0) for masks in (None, True))
    assert plain.documents is None
    assert masked.tokens.equal(plain.tokens)
    assert masked.labels.equal(plain.labels.masked_fill(plain.tokens == 256, NOT_COUNTED))
    for tokens, lengths in zip(plain.tokens.tolist(), masked.documents, strict=True):
        ends = {place + 1 for place, token in enumerate(tokens) if token == 256} | {seq_len}
        assert list(itertools.accumulate(lengths)) == sorted(ends)


def test_text_mixed_with_examples_is_masked_too(tmp_path, prepared):
    rows = {"text": {"text": "abc"}, "pairs": {"prompt": "q", "completion": "a"}}
    sources = [
        SourceConfig(path=write_rows(tmp_path / f"{name}.jsonl", [row] * 4)) for name, row in rows.items()
    ]
    batch = batches(prepared(sources=sources), 8, 2).at(0)
    assert sorted(batch.documents) == [[3, 3, 2], [4, 4]]
