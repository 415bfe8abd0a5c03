"""How the kernels divide their work."""

from typing import Any, NamedTuple

import torch

from .launch import blocks, next_power_of_two

_MULTIPROCESSORS = 132


class Block(NamedTuple):
    """What one program takes at a time."""

    rows: int
    columns: int
    warps: int

    @property
    def constants(self) -> dict[str, Any]:
        return {"BLOCK_ROWS": self.rows, "BLOCK_COLUMNS": self.columns, "num_warps": self.warps}

    def programs(self, shape: tuple[int, int]) -> int:
        return blocks(shape[0], self.rows) * blocks(shape[1], self.columns)


class Turns(NamedTuple):
    """A program that takes many blocks of the same columns in turn, loading `stages - 1` of them ahead."""

    block: Block
    warps_on_a_multiprocessor: int
    stages: int

    @property
    def constants(self) -> dict[str, Any]:
        return self.block.constants | {"STAGES": self.stages}

    def programs(self, shape: tuple[int, int]) -> Any:
        across = blocks(int(shape[1]), self.block.columns)
        resident = _MULTIPROCESSORS * max(self.warps_on_a_multiprocessor // self.block.warps, 1)
        return across * torch.sym_min(blocks(shape[0], self.block.rows), max(resident // max(across, 1), 1))


def whole_rows(columns: int, thread_elements: int) -> Block:
    padded = max(next_power_of_two(int(columns)), 16)
    rows = max(2048 // padded, 1)
    return Block(rows, padded, min(max(rows * padded // (32 * thread_elements), 4), 32))


class RowsInTurn(NamedTuple):
    thread_elements: int
    warps_on_a_multiprocessor: int
    stages: int

    def of(self, columns: int) -> Turns:
        return Turns(whole_rows(columns, self.thread_elements), self.warps_on_a_multiprocessor, self.stages)


# The most values of a row that a program reads once and holds, and of those for each thread.
LONGEST_HELD_ROW = 16384
HELD_BY_A_THREAD = 32
# Of a longer row, in values read.
LONG_ROW_PART = Block(1, 4096, 8)
# The longest row beside which a program also holds something for each column.
LONGEST_ROW_IN_TURN = 8192

STRAIGHT = Block(32, 128, 4)
FLIPPED = Block(64, 128, 8)
BOTH_WAYS = Block(64, 128, 8)
WHOLE_TILES = Block(128, 128, 8)
SWIGLU_GRADIENT = Block(32, 256, 8)
ROPE = Block(8, 512, 4)
MEASURING = Turns(Block(4, 512, 4), 24, 3)
SUMMING = Turns(Block(4, 512, 4), 24, 1)
GRADIENT_ROWS = RowsInTurn(16, 24, 1)
NORM_BACKWARD = RowsInTurn(8, 32, 1)
