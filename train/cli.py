"""The `fp8dist` command."""

import argparse
import json
import os
import sys
import time
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from . import session
from .config import Config, load_config, settings
from .config_files import shipped_configs
from .data import DataError
from .errors import RunFailed, UserError
from .hub.export import export
from .hub.resolve import resolve
from .plan.dry_run import report
from .report.comparison import comparison_table, read_runs
from .report.console import printable
from .report.plot import plot
from .run.environment import fp8dist_version
from .run.retry import Diverged

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options, unknown = _parser().parse_known_args(arguments)
    try:
        if "config" in options:
            options.config = load_config(options.config, _overrides(options, unknown))
        elif unknown:
            raise UserError(f"Unexpected arguments: {' '.join(unknown)}")
        options.command(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except torch.OutOfMemoryError as error:
        advice = "`fp8dist plan` predicts the peak. Try a smaller training.micro_batch, or more ranks."
        print(f"fp8dist: {error}\n{advice}", file=sys.stderr)
        return FAILED
    except (UserError, DataError, OSError) as error:
        if isinstance(error, OSError) and error.errno is None:
            raise
        if int(os.environ.get("LOCAL_RANK", "0")):
            # Usually the node's first rank has the same to say, and the launcher ends us once it has.
            time.sleep(3)
        message = error.with_command(arguments[1:]) if isinstance(error, Diverged) else error
        print(printable(f"fp8dist: {message}"), file=sys.stderr)
        return FAILED if isinstance(error, RunFailed | OSError) else REFUSED
    return 0


def _train(options: argparse.Namespace) -> None:
    session.train(options.config)


def _prepare(options: argparse.Namespace) -> None:
    print(printable(session.prepare(options.config)))


def _plan(options: argparse.Namespace) -> None:
    print(report(resolve(options.config), options.ranks, options.ranks_per_node))


def _export(options: argparse.Namespace) -> None:
    step = export(options.run_dir, options.out_dir, options.step, options.dtype)
    print(printable(f"Exported step {step} to {options.out_dir}"))


def _plot(options: argparse.Namespace) -> None:
    runs = read_runs(options.run_dirs)
    print(comparison_table(runs), end="\n\n")
    for path in plot(runs, options.out or runs[0].folder.path / "plots"):
        print(printable(f"Wrote {path}"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fp8dist", description="Train a Llama in FP8.")
    parser.add_argument("--version", action="version", version=f"fp8dist {fp8dist_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name, help=summary, description=summary, usage=usage, allow_abbrev=False
        )
        subparser.set_defaults(command=command)
        return subparser

    usage = "%(prog)s CONFIG [--section.key VALUE ...]"
    _add_settings(
        add("train", _train, "Train or resume. For several ranks: torchrun -m fp8dist_train.", usage)
    )
    _add_settings(add("prepare", _prepare, "Tokenise a config's data ahead of training.", usage))

    plan = add("plan", _plan, "Predict memory and traffic, with no GPU.", f"{usage} --ranks N")
    plan.add_argument("--ranks", type=_positive, required=True, metavar="N", help="Ranks in the job.")
    plan.add_argument("--ranks-per-node", type=_positive, default=8, metavar="N", help="Default: 8")
    _add_settings(plan)

    export = add("export", _export, "Write a run's weights and tokenizer as a Hugging Face folder.")
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="Or the folder of one checkpoint.")
    export.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    export.add_argument("--step", type=_positive, help="Default: the latest checkpoint.")
    export.add_argument("--dtype", choices=["float32", "bfloat16"], help="Default: as trained.")

    plot = add("plot", _plot, "Compare runs in a table, and draw their losses and FP8 health as PNG files.")
    plot.add_argument("run_dirs", type=Path, nargs="+", metavar="RUN_DIR")
    plot.add_argument("--out", type=Path, metavar="FOLDER", help="Default: plots/ in the first RUN_DIR.")
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help=f"A TOML file, or one of: {', '.join(shipped_configs())}."
    )
    groups: dict[str, Any] = {}
    for key, schema in settings():
        section = key.partition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(f"[{section}]")
        kinds = [option["type"] for option in schema.get("anyOf", [schema]) if option.get("type") != "null"]
        default = "" if schema.get("default") in (None, "") else f" Default: {json.dumps(schema['default'])}"
        groups[section].add_argument(
            f"--{key}",
            type=_collection if {"array", "object"} & set(kinds) else str,
            default=argparse.SUPPRESS,
            metavar="|".join(schema.get("enum") or [kind.upper() for kind in kinds]),
            help=(schema.get("description", "") + default).replace("%", "%%"),
        )


def _overrides(options: argparse.Namespace, unknown: list[str]) -> dict[str, Any]:
    """Unknown keys go in too: the config's own check has the better message for them."""
    names = [argument[2:].partition("=")[0] for argument in unknown if argument.startswith("--")]
    if unknown and not (names and all(names) and set(names).isdisjoint(Config.model_fields)):
        raise UserError(f"Unexpected arguments: {' '.join(unknown)}. A setting is --section.key VALUE.")
    return {key: value for key, value in vars(options).items() if "." in key} | dict.fromkeys(names, "")


def _collection(text: str) -> Any:
    """An array or table in TOML. Other text is left for the config to judge."""
    try:
        return tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", "{")) else text
    except tomllib.TOMLDecodeError:
        return text


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)
