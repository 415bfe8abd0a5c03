"""A small tokenizer, chat templates of the kinds that models ship, and rows for them."""

import json
import random
import textwrap
from pathlib import Path

import tokenizers
import transformers


def _with_headers(turn, opening="", prompt="", otherwise=""):
    return (
        f"{opening}{{% for m in messages %}}<|start|>{{{{ m.role }}}}\n{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|start|>assistant\n{prompt}{{% else %}}{otherwise}{{% endif %}}"
    )


_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|start|>system\nBe brief.{{ tools or '' }}<|end|>\n{% endif %}"
)
TEMPLATES = {
    "headers": _with_headers("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|end|>\n", _SYSTEM),
    # The same text, with the answers marked for transformers.
    "tagged": _with_headers(
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}",
        _SYSTEM,
    ),
    "trimming": _with_headers("{{ m.content | trim }}<|end|>", opening="<s>"),
    "ends the text": _with_headers("{{ m.content }}<|end|>\n", otherwise="</s>"),
    "drops reasoning": _with_headers(
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n", prompt="<think>"
    ),
    "no header": "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}<s>[{{ m.content }}]{% endif %}{% endfor %}",
    "plain words": "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}",
    "closes twice": _with_headers("{{ m.content }}<|end|></s>"),
    "moves the system": "{% for m in messages[1:] %}{% if m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}[{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}]{% endif %}{% endfor %}",
}


def as_transformers_labels(pretrained, messages):
    """The ids of the template "headers", and -100 in place of each that is not the assistant's."""
    found = pretrained.apply_chat_template(
        messages, chat_template=TEMPLATES["tagged"], return_dict=True, return_assistant_tokens_mask=True
    )
    pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
    return found["input_ids"], [token if is_answer else -100 for token, is_answer in pairs]


def make_tokenizer(template=TEMPLATES["headers"], adds_bos=False):
    backend = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    specials = ["<s>", "</s>", "<|start|>", "<|end|>"]
    backend.train([textwrap.__file__], vocab_size=320, special_tokens=specials, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def chat(*contents):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def some_chats(count, seed=0):
    """Of one or two exchanges, with answers of very different lengths."""
    words, pick = Path(textwrap.__file__).read_text().split(), random.Random(seed)
    return [
        chat(
            *(" ".join(pick.choices(words, k=pick.choice([1, 1, 2, 5]))) for _ in range(pick.choice([2, 4])))
        )
        for _ in range(count)
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
