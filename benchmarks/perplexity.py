"""A pretrained model's perplexity on a text file, unconverted and under each recipe.

python -m benchmarks.perplexity TEXT_FILE [--model HuggingFaceTB/SmolLM2-135M]
"""

import argparse
import copy
import math
from pathlib import Path

import torch
import transformers

import fp8dist

from .measuring import environment, print_table


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return math.exp(sum(model(w, labels=w).loss.item() for w in windows) / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(
        args.text.read_text(encoding="utf-8-sig"), return_tensors="pt", verbose=False
    ).input_ids[0]
    if len(tokens) < (args.windows + 1) * args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens: too few for these windows")
    # One more window calibrates, and is not scored.
    calibration, *scored = tokens[: (args.windows + 1) * args.length].view(-1, 1, args.length).to(device)
    windows = torch.stack(scored)
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)

    def converted(recipe: str) -> torch.nn.Module:
        return fp8dist.convert(copy.deepcopy(original), recipe, skip=["lm_head"])

    results = {"unconverted": perplexity(original, windows)}
    for recipe in fp8dist.RECIPES:
        model = converted(recipe)
        if fp8dist.RECIPES[recipe].history is not None:
            # Only a training step fills a history, and only training mode uses it.
            model.train()(calibration, labels=calibration).loss.backward()
        results[recipe] = perplexity(model, windows)
    results["rowwise, frozen, static scales"] = perplexity(
        fp8dist.freeze(converted("rowwise"), [calibration]), windows
    )
    print(environment(), end="\n\n")
    rows = [
        [name, value, f"{100 * (value / results['unconverted'] - 1):+.1f}%"]
        for name, value in results.items()
    ]
    print_table(["model", "perplexity", "change"], rows)


if __name__ == "__main__":
    main()
