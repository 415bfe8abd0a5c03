"""The way on for a run whose loss has exploded, or is no longer finite."""

import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..config import Config, OptimizerConfig
from ..errors import RunFailed
from .job import launched_ranks


class Fallback(NamedTuple):
    """A checkpoint to go back to."""

    folder: Path
    step: int
    lr: float
    """The peak learning rate of the run that saved it."""


class Diverged(RunFailed):
    def __init__(self, account: str, settings: dict[str, str]) -> None:
        """`settings` make a run that goes back to before the trouble."""
        super().__init__(account, settings)
        self.account, self.settings = account, settings

    def __str__(self) -> str:
        return f"{self.account}, add these settings:\n  {_for_shell(self._flags())}"

    def with_command(self, arguments: Sequence[str]) -> str:
        """The message, for a run that `fp8dist train` started with `arguments`."""
        kept, rest = [], iter(arguments)
        for argument in rest:
            name, has_value, _ = argument.partition("=")
            if not name.startswith("--") or name[2:] not in self.settings:
                kept.append(argument)
            elif not has_value:
                next(rest, None)
        ranks, verb, program = launched_ranks(), "run", "fp8dist train"
        if ranks > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
            program = f"torchrun --standalone --nproc-per-node {ranks} -m fp8dist_train"
        elif ranks > 1:
            verb, program = "have your launcher run", "python -m fp8dist_train"
        return f"{self.account}, {verb}:\n  {program} {_for_shell(kept + self._flags())}"

    def _flags(self) -> list[str]:
        return [word for key, value in self.settings.items() for word in (f"--{key}", value)]


def _for_shell(words: Sequence[str]) -> str:
    """Control codes never reach the terminal, so they are spelt in the $'...' of bash and zsh."""

    def escaped(word: str) -> str:
        spelt = (
            chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}"
            for byte in os.fsencode(word)
        )
        return f"$'{''.join(spelt)}'"

    return " ".join(shlex.quote(word) if word.isprintable() else escaped(word) for word in words)


def retry_settings(config: Config, start: Fallback | None) -> dict[str, str]:
    """A new folder, and a lower learning rate."""
    folder = os.path.abspath(Path(config.run.dir).expanduser())
    names = (f"{folder}-retry{number if number > 1 else ''}" for number in itertools.count(1))
    settings = {"run.dir": next(name for name in names if not os.path.lexists(name))}
    lr = min(config.optimizer.lr / 10, OptimizerConfig().lr)
    if start:
        settings["run.start_from"], lr = os.path.abspath(start.folder), start.lr
        if not 0 < lr < config.optimizer.lr:  # Unless the trouble came with a higher rate.
            lr = config.optimizer.lr / 2 * min(1, start.step / max(1, config.optimizer.warmup_steps))
    elif config.run.start_from:
        settings["run.start_from"] = ""
    return settings | {"optimizer.lr": f"{lr:.3g}"}
