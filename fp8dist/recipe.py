"""What a recipe is: three casts, each a format and a scale tile."""

from dataclasses import dataclass
from typing import Literal

import torch

# The rows and columns that share one scale. None spans the axis.
Tile = tuple[int | None, int | None]

BLOCK = 128
WHOLE: Tile = (None, None)
ROW: Tile = (1, None)
ROW_BLOCK: Tile = (1, BLOCK)
SQUARE_BLOCK: Tile = (BLOCK, BLOCK)

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2

Role = Literal["input", "weight", "grad_output"]
ROLES: tuple[Role, ...] = ("input", "weight", "grad_output")


@dataclass(frozen=True)
class Cast:
    """An FP8 format, and the tile of a matrix that shares one power-of-two scale."""

    dtype: torch.dtype = E4M3
    tile: Tile = ROW

    def __post_init__(self) -> None:
        if self.dtype not in (E4M3, E5M2):
            raise ValueError(f"dtype must be {E4M3} or {E5M2}, got {self.dtype!r}")
        tiles = (WHOLE, ROW, ROW_BLOCK, SQUARE_BLOCK)
        if self.tile not in tiles:
            raise ValueError(f"tile must be one of {tiles}, which the hardware multiplies; got {self.tile!r}")


@dataclass(frozen=True)
class History:
    """Delayed scaling: a scale covers `2 ** margin` times the `reduction` of the last `length` amaxes."""

    length: int = 32
    reduction: Literal["max", "mean", "most_recent"] = "max"
    margin: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.length, int) or not 1 <= self.length <= 65536:
            raise ValueError(f"length must be a whole number from 1 to 65536, got {self.length!r}")
        if self.reduction not in ("max", "mean", "most_recent"):
            raise ValueError(f"reduction must be 'max', 'mean' or 'most_recent', got {self.reduction!r}")
        if not isinstance(self.margin, int) or not 0 <= self.margin <= 8:
            raise ValueError(f"margin must be a whole number from 0 to 8, got {self.margin!r}")


@dataclass(frozen=True)
class Recipe:
    """How a layer casts its three operands. The defaults are the rowwise recipe."""

    input: Cast = Cast()
    weight: Cast = Cast()
    grad_output: Cast = Cast()
    # With a history, input and gradient scales come from earlier steps.
    history: History | None = None
    high_precision_weight_grad: bool = False
    # The hardware's faster, less exact accumulation, for the forward product only.
    fast_accum: bool = True

    def __post_init__(self) -> None:
        casts = [getattr(self, role) for role in ROLES]
        if not all(isinstance(cast, Cast) for cast in casts):
            raise TypeError(f"input, weight and grad_output must each be a Cast, got {casts}")
        if self.input.dtype != E4M3 or self.weight.dtype != E4M3:
            raise ValueError("only grad_output may be e5m2: the hardware needs e4m3 on a product's right")
        if SQUARE_BLOCK in (self.input.tile, self.grad_output.tile):
            raise ValueError("only the weight may have 128 x 128 tiles")
        if self.history is not None and any(cast.tile != WHOLE for cast in casts):
            raise ValueError("a history needs whole-tensor tiles, (None, None), in all three casts")


_PER_TENSOR = (Cast(E4M3, WHOLE), Cast(E4M3, WHOLE), Cast(E5M2, WHOLE))

RECIPES = {
    "tensorwise": Recipe(*_PER_TENSOR),
    "rowwise": Recipe(),
    "blockwise": Recipe(Cast(E4M3, ROW_BLOCK), Cast(E4M3, SQUARE_BLOCK), Cast(E4M3, ROW_BLOCK)),
    "delayed": Recipe(*_PER_TENSOR, history=History()),
}


def resolve_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}: expected a Recipe or one of {', '.join(RECIPES)}")
    return RECIPES[recipe]


def recipe_name(recipe: Recipe) -> str:
    return next((name for name, preset in RECIPES.items() if preset == recipe), "custom")
