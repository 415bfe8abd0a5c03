"""The trainer's loss and gradient on packed conversations, against those of transformers on each alone.

python -m benchmarks.fine_tuning TEXT_FILE [--conversations 12]

The conversations are cut from the text. The model is the fine-tune config's, in fp32.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from fp8dist_train.config import load_config
from fp8dist_train.hub.resolve import resolve
from fp8dist_train.run.feed import open_feed
from fp8dist_train.session import open_run
from fp8dist_train.step import compute_gradients

from .measuring import environment, print_table

MODEL = load_config("fine-tune").model.init_from
NO_FP8 = {"float8.recipe": "none"}
VARIANTS: dict[str, dict[str, Any]] = {
    "packed, one micro-batch": NO_FP8 | {"training.micro_batch": 1024},
    "packed, micro-batches of 1": NO_FP8 | {"training.micro_batch": 1},
    "packed, FP8 rowwise": {},
    "packed, `data.mask_documents = false`": NO_FP8 | {"data.mask_documents": False},
}


class Result(NamedTuple):
    counted: int
    loss: float
    gradient_norm: float


def conversations_from(text: str, count: int) -> list[list[dict[str, str]]]:
    """Of one or two exchanges, in which the assistant goes on with the user's words."""
    pick, words = random.Random(0), iter(text.split()[1000:])

    def turn(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(next(words) for _ in range(pick.randint(2, most)))}

    exchange = (("user", 12), ("assistant", 30))
    return [[turn(*each) for each in exchange * pick.randint(1, 2)] for _ in range(count)]


def by_transformers(conversations: list) -> Result:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # Its padding token is the one that ends a turn, whose lookups transformers would give no gradient.
    model.get_input_embeddings().padding_idx = None
    examples = []
    for messages in conversations:
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(
                messages[:turn], add_generation_prompt=True, return_dict=False
            )
            answer = slice(len(prompt), ids.tolist().index(tokenizer.eos_token_id, len(prompt)) + 1)
            labels[answer] = ids[answer]
        examples.append((ids[None], labels[None]))
    counted, total = sum(int((labels != -100).sum()) for _, labels in examples), 0.0
    for ids, labels in examples:
        loss = model(ids, labels=labels, num_items_in_batch=counted).loss
        loss.backward()
        total += loss.item()
    return Result(counted, total, _gradient_norm(model))


def by_the_trainer(conversations: list, settings: dict[str, Any]) -> Result:
    """The first step of a run whose global batch holds all the conversations."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
        settings = settings | {
            "run.dir": f"{folder}/run",
            "data.path": str(path),
            "data.cache_dir": f"{folder}/tokens",
            "training.seq_len": 256,
            "training.compute_dtype": "float32",
            "metrics.peak_tflops": 1,
            "wandb.mode": "disabled",
        }
        sequences = open_feed(resolve(load_config("fine-tune", settings))).training.samples
        with open_run(load_config("fine-tune", settings | {"training.global_batch": sequences})) as (
            trainer,
            _,
        ):
            batch = trainer.batches.at(0).to(trainer.job.device)
            loss = compute_gradients(trainer.model, batch, trainer.job.layout.micro_batch)
            return Result(int(batch.counted()), loss.item(), _gradient_norm(trainer.model))


def _gradient_norm(model: torch.nn.Module) -> float:
    return sum(float(parameter.grad.double().square().sum()) for parameter in model.parameters()) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--conversations", type=int, default=12)
    args = parser.parse_args()
    conversations = conversations_from(args.text.read_text(encoding="utf-8-sig"), args.conversations)
    results = {"transformers, one at a time": by_transformers(conversations)}
    results |= {name: by_the_trainer(conversations, settings) for name, settings in VARIANTS.items()}
    print(environment(), end="\n\n")
    rows = [[name, counted, f"{loss:.6f}", f"{norm:.5f}"] for name, (counted, loss, norm) in results.items()]
    print_table([MODEL, "counted tokens", "loss", "gradient norm"], rows)


if __name__ == "__main__":
    main()
