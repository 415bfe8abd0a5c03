"""The settings that a config leaves to its pretrained model, its tokenizer, and the run that it continues."""

import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any

import pydantic

from ..architecture import Architecture
from ..checkpoint.source import Source, find_source
from ..config import Config, ModelConfig, flatten
from ..data import load_tokenizer
from ..errors import UserError
from ..run.continuation import ROPE_KEYS, different_model
from ..run.record import RunRecord
from .pretrained import read_architecture, weights_digest

_CHANGE_NO_WEIGHT = (*ROPE_KEYS, "model.norm_eps")


def resolve(config: Config) -> Config:
    """Fills in what `model.init_from` and the tokenizer decide. A run that has begun needs neither again."""
    model, data = config.model, config.data
    if model.init_from:
        source = find_source(config)
        if source and same_place(model.init_from, source.record.config["model"]["init_from"]):
            shape, tokenizer = architecture_of(source.record), _tokenizer_of(source)
        else:
            shape, tokenizer = read_architecture(model.init_from), model.init_from
        if "tokenizer" not in data.model_fields_set or same_place(data.tokenizer, model.init_from):
            data = data.model_copy(update={"tokenizer": tokenizer})
        model = ModelConfig(**vars(_with_settings(shape, config)), init_from=model.init_from)
    elif not model.vocab_size:
        model = dataclasses.replace(model, vocab_size=load_tokenizer(data.tokenizer).vocab_size)
    return config.model_copy(update={"model": model, "data": data})


def same_place(first: str, second: str) -> bool:
    """Of two folders or names on the hub, whether they exist or not."""
    places = {os.path.realpath(os.path.expanduser(name)) for name in (first, second)}
    return bool(first and second) and len(places) == 1


def architecture_of(record: RunRecord) -> Architecture:
    return pydantic.TypeAdapter(Architecture).validate_python(record.config["model"])


def _tokenizer_of(source: Source) -> str:
    name = source.record.config["data"]["tokenizer"]
    return name if name == "bytes" or not source.description else str(source.description)


def _settings(shape: Architecture) -> dict[str, Any]:
    return flatten(dataclasses.asdict(shape), "model.")


def _differences(config: Config, shape: Architecture) -> dict[str, Any]:
    """The model's settings that were given, and are not those of `shape`."""
    ours, theirs, default = map(_settings, (config.model.architecture, shape, Architecture()))
    given = {key for key in ours if config.given.precedence(key)}
    # A config that was made in Python has no list of what was given.
    given |= {key for key in ours if key.startswith(ROPE_KEYS) and ours[key] != default[key]}
    return {key: value for key, value in ours.items() if key in given and value != theirs[key]}


def _with_settings(shape: Architecture, config: Config) -> Architecture:
    """`shape` replaces that of a config file. RoPE's settings, and overrides, are applied or refused."""
    theirs, overrides, name = _settings(shape), config.given.as_overrides, config.model.init_from
    differences = _differences(config, shape)
    if not config.model.vocab_size:
        differences.pop("model.vocab_size", None)
    reshaping = [key for key in differences if not key.startswith(_CHANGE_NO_WEIGHT)]
    if refused := [key for key in reshaping if key in overrides]:
        raise UserError(
            f"The weights of {name} (model.init_from) decide these settings, so leave them out:"
            + "".join(f"\n  {key} is {theirs[key]!r} there, not {differences[key]!r}" for key in refused)
        )
    applied = {
        key: value for key, value in differences.items() if key.startswith(ROPE_KEYS) or key in overrides
    }
    # RoPE that was set beneath init_from, along with another shape, was meant for that other model.
    precedence = config.given.precedence
    unclear = sorted(key for key in applied if precedence(key) < precedence("model.init_from"))
    if reshaping and unclear:
        ours, own = (
            shlex.join(word for key in unclear for word in (f"--{key}", str(values[key])))
            for values in (applied, theirs)
        )
        raise UserError(
            f"The config describes another model than {name} (model.init_from), with another RoPE. "
            f"Pass {own} to keep the RoPE that the weights were trained with, or {ours} to change it."
        )
    scaling = config.model.rope_scaling
    if scaling.kind == shape.rope_scaling.kind or "model.rope_scaling.kind" not in applied:
        scaling = shape.rope_scaling
    try:
        scaling = dataclasses.replace(scaling, **_table(applied, "model.rope_scaling"))
    except ValueError as error:
        raise UserError(f"model.rope_scaling, applied to that of {name}: {error}") from None
    return dataclasses.replace(shape, rope_scaling=scaling, **_table(applied, "model"))


def _table(settings: dict[str, Any], table: str) -> dict[str, Any]:
    parts = ((key.rpartition("."), value) for key, value in settings.items())
    return {name: value for (prefix, _, name), value in parts if prefix == table}


def describe_settings(asked: Config, resolved: Config) -> str:
    """For the log: what became of the model's settings beside `model.init_from`."""
    model = resolved.model
    final = _settings(model.architecture)
    replaced = [
        f"{key} is {final[key]!r}, not {value!r}"
        for key, value in _differences(asked, model.architecture).items()
    ]
    rope = f"RoPE: model.rope_theta is {model.rope_theta!r}" + (
        f", with {model.rope_scaling.kind} scaling by {model.rope_scaling.factor:g}"
        if model.rope_scaling.kind != "none"
        else ", with no scaling"
    )
    heading = f"The model of model.init_from replaces the shape in the config file{':' if replaced else '.'}"
    return "\n  ".join([heading, *replaced]) + f"\n{rope}"


def check_same_origin(config: Config, source: Source) -> None:
    """Pretrained weights and a tokenizer may have moved since `source` began, but must be the same ones."""
    before, changes = source.record.config, []
    old, new = before["model"]["init_from"], config.model.init_from
    if new and not same_place(old, new) and not _has_moved(old, new, source.record):
        changes.append(f"model.init_from was {old!r}, and is now {new!r}")
    old, new = before["data"]["tokenizer"], config.data.tokenizer
    saved = _tokenizer_of(source)
    if new not in (old, saved) and (
        load_tokenizer(new).vocabulary_digest != load_tokenizer(saved).vocabulary_digest
    ):
        changes.append(f"data.tokenizer was {old!r}, and is now {new!r}")
    if changes:
        remedy = "To go on from it, give the earlier value. For a new model, choose another run.dir."
        raise different_model(source.folder, changes, remedy)


def _has_moved(old: str, new: str, record: RunRecord) -> bool:
    if not old or not Path(new).expanduser().is_dir():
        return False
    digest = record.pretrained_digest
    if not digest and Path(old).expanduser().is_dir():  # 0.1.0 recorded none.
        digest = weights_digest(old)
    return not digest or digest == weights_digest(new)
