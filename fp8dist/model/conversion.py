"""Turns a model's linear layers into Float8Linear, and says which it left alone."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import fsdp
from .._torch.internals import children_of
from ..layers.linear import Float8Linear
from ..ops.producer import ProducerModule
from ..recipe import Recipe, recipe_name, resolve_recipe
from ..scaling.history import Cohort

logger = logging.getLogger("fp8dist")

Model = TypeVar("Model", bound=nn.Module)

# What torch.compile and checkpoint_wrapper add to a name, and the state dict does not.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def convert(
    model: Model,
    recipe: str | Recipe | Mapping[str, str | Recipe] = "rowwise",
    skip: str | Iterable[str] | None = (),
    *,
    min_features: int = 0,
) -> Model:
    """Converts every plain `nn.Linear` in place. Nothing changes if it raises.

    `skip` holds globs of module names; a match leaves out everything inside that module. `recipe` may
    map such globs to recipes, of which the first match counts. Layers with fewer than `min_features`
    inputs or outputs are left out.
    """
    by_pattern = recipe if isinstance(recipe, Mapping) else {"*": recipe}
    recipes = {pattern: resolve_recipe(each) for pattern, each in by_pattern.items()}
    skip = [skip] if isinstance(skip, str) else list(skip or ())
    names = _names(model)
    for pattern in (*skip, *recipes):
        if not any(fnmatchcase(name, pattern) for each in names.values() for name in each):
            examples = [each[0] for module, each in names.items() if isinstance(module, nn.Linear)][:3]
            raise ValueError(f"the pattern {pattern!r} matches no module; names look like {examples}")

    chosen: dict[nn.Linear, Recipe] = {}
    left_out: dict[nn.Linear, str] = {}
    for layer, (name, *_) in names.items():
        if not isinstance(layer, nn.Linear):
            continue
        matched = _first_match(recipes, names[layer])
        if (skipped := _first_match(skip, names[layer])) is not None:
            left_out[layer] = f"matches the skip pattern {skipped!r}"
        elif matched is None:
            left_out[layer] = "matches no recipe pattern"
        elif isinstance(layer, Float8Linear):
            if layer.recipe != recipes[matched]:
                raise ValueError(
                    f"{name!r} is already converted, with the {recipe_name(layer.recipe)} recipe. "
                    "Skip it to keep that recipe, or convert a fresh model."
                )
        elif isinstance(layer.weight, DTensor) and fsdp.unit_of(layer) is not None:
            raise RuntimeError(f"{name!r} is already sharded: call convert before fully_shard")
        elif min(layer.in_features, layer.out_features) < min_features:
            left_out[layer] = f"has fewer than {min_features} inputs or outputs"
        elif type(layer) is not nn.Linear or "forward" in vars(layer):
            left_out[layer] = f"is a {type(layer).__name__} that may compute something of its own"
            logger.warning("fp8dist leaves out %r, which %s", name, left_out[layer])
        else:
            chosen[layer] = recipes[matched]

    for layer, layer_recipe in chosen.items():
        Float8Linear.from_linear(layer, layer_recipe)
    for layer, reason in left_out.items():
        vars(layer)["fp8dist_left_out"] = reason
    cohort = Cohort()
    for state in (layer.weight_state for layer in names if isinstance(layer, Float8Linear)):
        if state.history is not None and state.root is None:
            state.history.join(cohort)
    _link_producers(model)
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", describe(model))
    return model


def describe(model: nn.Module) -> str:
    """Which linear layers run in FP8, and why the others do not. Numbered layers share a line."""
    lines: Counter[tuple[str, str]] = Counter()
    first_names: dict[tuple[str, str], str] = {}
    converted = 0
    for layer, (name, *_) in _names(model).items():
        if isinstance(layer, Float8Linear):
            converted += 1
            state = f"FP8, {recipe_name(layer.recipe)}"
        elif isinstance(layer, nn.Linear):
            state = f"left out: {vars(layer).get('fp8dist_left_out', 'was not passed to convert')}"
        else:
            continue
        key = ".".join("*" if part.isdigit() else part for part in name.split(".")), state
        lines[key] += 1
        first_names.setdefault(key, name or type(layer).__name__)
    return "\n".join(
        [f"{converted} of {lines.total()} linear layers run in FP8"]
        + [
            f"  {first_names[key] if count == 1 else f'{key[0]} ({count} layers)'}: {key[1]}"
            for key, count in lines.items()
        ]
    )


def float8_layers(model: nn.Module) -> dict[str, Float8Linear]:
    """The converted layers, named as in the state dict."""
    return {names[0]: layer for layer, names in _names(model).items() if isinstance(layer, Float8Linear)}


def _names(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(".".join(p for p in name.split(".") if p not in _WRAPPERS))
    return names


def _first_match(patterns: Iterable[str], names: list[str]) -> str | None:
    """The first pattern that matches one of a layer's names, or a module around it."""
    scopes = [scope for name in names for scope in itertools.accumulate(name.split("."), "{}.{}".format)]
    return next((pattern for pattern in patterns if any(fnmatchcase(s, pattern) for s in scopes)), None)


def _link_producers(model: nn.Module) -> None:
    """In an `nn.Sequential`, lets a producer write FP8 for the layer after it, unless it has other uses."""
    uses = Counter(child for parent in model.modules() for child in children_of(parent))
    for parent in model.modules():
        if type(parent).forward is nn.Sequential.forward:
            for producer, layer in itertools.pairwise(children_of(parent)):
                if (
                    isinstance(producer, ProducerModule)
                    and isinstance(layer, Float8Linear)
                    and uses[producer] == 1
                ):
                    producer.write_for(layer)
