"""The FP8 output head against the bf16 one: its errors on a model's hidden states, and its speed.

python -m benchmarks.head errors TEXT_FILE [--models NAME ...] [--tokens 4096]
python -m benchmarks.head speed [--tokens 16384] [--vocab-size 128256] [--dim 2048]    # needs a GPU
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8dist
from fp8dist.ops import CrossEntropyHead

from .measuring import best_seconds, environment, gpu_clock, print_table

MODELS = ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
WINDOW = 512
# A token is confident if the model gives its target this probability.
CONFIDENT = 0.9


class Batch(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


class Errors(NamedTuple):
    """Relative, and in L2 norm."""

    loss: float
    hidden_grad: float
    weight_grad: float
    # Over the rows of words that are no target, each by its own norm, as Adam would see it.
    median_rare_row: float
    percentile_99_rare_row: float


def model_batch(name: str, text: str, tokens: int, pretrained: bool = True, device: str = "cpu") -> Batch:
    """What the head of a bf16 model gets for the start of `text`."""
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    if len(ids) <= tokens:
        raise ValueError(f"the text has {len(ids)} tokens, and more than {tokens} are needed")
    loader = transformers.AutoModelForCausalLM
    if pretrained:
        model = loader.from_pretrained(name, dtype=torch.bfloat16)
    else:
        torch.manual_seed(0)
        model = loader.from_config(transformers.AutoConfig.from_pretrained(name), dtype=torch.bfloat16)
    model, ids = model.to(device).eval(), ids.to(device)
    with torch.no_grad():
        hidden = [
            model.base_model(window[None]).last_hidden_state[0] for window in ids[:tokens].split(WINDOW)
        ]
    return Batch(torch.cat(hidden), model.get_output_embeddings().weight.detach(), ids[1 : tokens + 1])


def only_confident(batch: Batch) -> Batch:
    logits = F.linear(batch.hidden, batch.weight).float()
    is_confident = (-F.cross_entropy(logits, batch.targets, reduction="none")).exp() >= CONFIDENT
    return Batch(batch.hidden[is_confident], batch.weight, batch.targets[is_confident])


def head_results(batch: Batch, recipe: str | None, chunk_tokens: int = 4096) -> tuple[Tensor, ...]:
    """The loss, and the gradients of the hidden states and of the weight."""
    head = CrossEntropyHead(*batch.weight.shape[::-1], chunk_tokens, recipe, device="meta")
    head.weight, hidden = nn.Parameter(batch.weight), batch.hidden.detach().requires_grad_()
    loss = head(hidden, batch.targets)
    return loss.detach(), *torch.autograd.grad(loss, (hidden, head.weight))


def errors(batch: Batch, actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> Errors:
    def relative(ours: Tensor, theirs: Tensor, dim: int | None = None) -> Tensor:
        return (ours.double() - theirs).norm(dim=dim) / theirs.double().norm(dim=dim)

    is_rare = expected[2].any(1).index_fill(0, batch.targets, False)
    rows = relative(actual[2][is_rare], expected[2][is_rare], dim=1)
    figures = (*map(relative, actual, expected), rows.median(), rows.quantile(0.99))
    return Errors(*(figure.item() for figure in figures))


def report_errors(args: argparse.Namespace) -> None:
    text, rows = args.text.read_text(encoding="utf-8-sig"), []
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in args.models:
        trained = model_batch(name, text, args.tokens, device=device)
        batches = {
            "pretrained": trained,
            "confident tokens": only_confident(trained),
            "freshly initialised": model_batch(name, text, args.tokens, pretrained=False, device=device),
        }
        for case, batch in batches.items():
            expected, recipes_by_errors = head_results(batch, None), dict[Errors, list[str]]()
            for recipe in fp8dist.RECIPES:
                found = errors(batch, head_results(batch, recipe), expected)
                recipes_by_errors.setdefault(found, []).append(recipe)
            for found, recipes in recipes_by_errors.items():
                label = "all" if len(recipes_by_errors) == 1 else ", ".join(recipes)
                figures = [f"{found.loss:.4%}", *(f"{error:.1%}" for error in found[1:])]
                rows.append([name.split("/")[-1], case, len(batch.targets), label, *figures])
    header = ["model", "case", "tokens", "recipes", "loss", "dHidden", "dW", "rare rows: median", "99%"]
    print_table(header, rows)


def report_speed(args: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("timing the head needs a GPU")
    torch.manual_seed(0)
    batch = Batch(
        torch.randn(args.tokens, args.dim, device="cuda").bfloat16(),
        (0.02 * torch.randn(args.vocab_size, args.dim, device="cuda")).bfloat16(),
        torch.randint(args.vocab_size, (args.tokens,), device="cuda"),
    )
    heads = {
        name: functools.partial(head_results, batch, recipe, args.chunk_tokens)
        for name, recipe in (("bf16", None), ("FP8", "rowwise"))
    }
    rows = []
    for name, seconds in best_seconds(heads, gpu_clock, round_seconds=0.2).items():
        torch.cuda.reset_peak_memory_stats()
        heads[name]()
        rows.append(
            [name, 1e3 * seconds, (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e9]
        )
    print_table(["head", "forward and backward, ms", "peak beyond the inputs, GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    accuracy, speed = commands.add_parser("errors"), commands.add_parser("speed")
    accuracy.set_defaults(report=report_errors)
    accuracy.add_argument("text", type=Path)
    accuracy.add_argument("--models", nargs="+", default=MODELS)
    accuracy.add_argument("--tokens", type=int, default=4096)
    speed.set_defaults(report=report_speed)
    for name, default in (("tokens", 16384), ("vocab-size", 128256), ("dim", 2048), ("chunk-tokens", 4096)):
        speed.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    print(environment(), end="\n\n")
    args.report(args)


if __name__ == "__main__":
    main()
