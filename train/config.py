"""Every setting of a run. The docstring under a field is its line in `--help`."""

import dataclasses
import difflib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

import fp8dist

from .architecture import Architecture
from .config_files import ConfigFile, merged, read_with_bases
from .data import DataConfig
from .errors import UserError
from .model import ActivationCheckpointing
from .optimizer import Decay, OptimizerName

Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Dtype = Literal["float32", "bfloat16"]

_RULES = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
_REMOVED = {"parallelism.async_tp": "it overlapped no collective of an FP8 layer"}


class Section(pydantic.BaseModel):
    model_config = _RULES

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("this setting does not take true or false")
        if isinstance(value, str) and "\0" in value:
            raise ValueError("this setting does not take a NUL character")
        return value


class RunConfig(Section):
    dir: str = Field(default="runs/default", min_length=1)
    """Folder for checkpoints and metrics, on a file system that all ranks share. A run found here resumes."""
    start_from: str = ""
    """A checkpoint's folder to go on from, in a new run.dir. Data, schedule and RoPE may change."""
    allow_data_change: bool = False
    """Resume although the data, seed, batch or sequence length changed. Samples may repeat or be missed."""
    timeout_seconds: PositiveInt = 900
    """How long a rank waits for the others before the job fails."""


@pydantic.dataclasses.dataclass(frozen=True, config=_RULES)
class ModelConfig(Architecture):
    init_from: str = ""
    """Hugging Face name or folder of a Llama or Qwen2 to start from, with its own architecture."""

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{key.name: getattr(self, key.name) for key in dataclasses.fields(Architecture)})


class TrainingConfig(Section):
    steps: PositiveInt = 1000
    """Optimizer steps in the whole run."""
    seq_len: PositiveInt = 128
    """Tokens in a sequence."""
    global_batch: PositiveInt = 8
    """Sequences in a step, over all ranks."""
    micro_batch: PositiveInt = 8
    """The most sequences that a rank takes through the model at once. Gradients accumulate over the rest."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the initial weights and the order of the data."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto takes CUDA where there is a GPU."""
    compute_dtype: Literal["auto", Dtype] = "auto"
    """Precision of everything outside FP8. auto is bfloat16 on a GPU and float32 on a CPU."""
    compile: bool = False
    """Compile each block."""
    activation_checkpointing: ActivationCheckpointing = "none"
    """The part of each block that backward computes again instead of keeping."""
    loss_chunk_tokens: PositiveInt = 4096
    """Tokens whose logits exist at one time."""
    max_skipped_steps: PositiveInt = 5
    """Stop after this many steps in a row with a non-finite loss or gradient, or an exploded loss."""
    deterministic: bool = False
    """Use repeatable GPU kernels only. Slower, and needed on a GPU for a resume to match bit for bit."""


class OptimizerConfig(Section):
    name: OptimizerName = "adamw"
    """adamw keeps weights and state in fp32. adamw_bf16 keeps them in bf16, with stochastic rounding."""
    lr: NonNegativeFloat = 3e-4
    """Peak learning rate."""
    beta1: Beta = 0.9
    """Decay of the first moment."""
    beta2: Beta = 0.95
    """Decay of the second moment."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """Applied to matrices, not to norms and biases."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip gradients to this norm; 0 turns clipping off."""
    warmup_steps: NonNegativeInt = 100
    """Steps of linear warm-up."""
    decay: Decay = "cosine"
    """Shape of the learning rate's decay."""
    decay_fraction: Fraction = 1.0
    """Share of the steps after warm-up that decay, at the end. Below 1 gives warm-up, stable, decay."""
    final_lr_fraction: Fraction = 0.1
    """Learning rate of the last step, as a share of the peak."""


class Float8Config(Section):
    recipe: str = Field(default="rowwise", json_schema_extra={"enum": [*fp8dist.RECIPES, "none"]})
    """How tensors are scaled. none turns every FP8 setting off."""
    skip: list[str] = []
    """Globs of linear layers to keep in high precision, such as ["blocks.0.*"]."""
    min_features: NonNegativeInt = 0
    """Keep layers with a side below this in high precision."""
    head: bool = False
    """Run the output head's two backward products in FP8. The logits stay in high precision."""
    save_swiglu: bool = False
    """Keep the input of SwiGLU, a block's largest activation, in FP8 for backward."""
    reduce_scatter: bool = False
    """Send gradients between data-parallel ranks in FP8. They are still summed in fp32."""

    @pydantic.field_validator("recipe")
    @classmethod
    def _known_recipe(cls, recipe: str) -> str:
        if recipe != "none" and recipe not in fp8dist.RECIPES:
            raise ValueError(f"choose one of {', '.join(fp8dist.RECIPES)} or none, not {recipe!r}")
        return recipe

    @property
    def enabled(self) -> bool:
        return self.recipe != "none"


class ParallelismConfig(Section):
    tp: PositiveInt = 1
    """Ranks that split each layer. Keep them on one node."""
    dp_replicate: PositiveInt = 1
    """Copies of the sharded model (HSDP)."""
    dp_shard: PositiveInt | None = None
    """Ranks over which FSDP shards. Default: the remaining ranks."""
    sequence_parallel: bool = True
    """Under tp, split the residual stream and the norms by position."""
    reshard_after_forward: bool = True
    """Free gathered weights after forward. false trades memory for one gather less."""
    reduce_dtype: Dtype = "float32"
    """Precision of the gradients that FSDP reduces."""


class CheckpointConfig(Section):
    interval: NonNegativeInt = 500
    """Steps between checkpoints. With 0, only the last step and a stop signal save."""
    keep: NonNegativeInt = 3
    """How many of the latest checkpoints stay, beside the last known to be good; 0 keeps all."""


class ValidationConfig(Section):
    interval: NonNegativeInt = 500
    """Steps between validations, if there is validation data. The last step has one too. 0 turns them off."""
    batches: PositiveInt = 16
    """Global batches in a validation: the same ones every time."""


class MetricsConfig(Section):
    interval: PositiveInt = 1
    """Steps between logged steps."""
    health_interval: NonNegativeInt = 100
    """Steps between samples of FP8 health; 0 turns them off. A sampled step runs uncompiled."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak, for MFU. Default: the bf16 figure of a known GPU, or else a timed matmul."""


class WandbConfig(Section):
    mode: Literal["offline", "online", "disabled"] = "offline"
    """offline writes inside run.dir. Only online sends anything."""
    project: str = "fp8dist"
    """Project of the run."""
    entity: str | None = None
    """Team or user. Default: that of your login."""
    name: str | None = None
    """Name of the run. Default: the last part of run.dir."""
    group: str | None = None
    """Runs of one group are shown together."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    """Labels of the run, such as ["baseline", "8b"]."""

    @pydantic.model_validator(mode="after")
    def _wandb_takes_the_project(self) -> Self:
        """wandb itself would refuse it only once training is under way, and then log nothing."""
        if self.mode != "disabled" and (len(self.project) > 128 or set(self.project) & set("/\\#?%:")):
            raise ValueError("project takes at most 128 characters, and none of / \\ # ? % :")
        return self


class ProfileConfig(Section):
    trace_step: NonNegativeInt = 0
    """Write a profiler trace of this step; 0 writes none."""
    memory_step: NonNegativeInt = 0
    """Write a memory snapshot of this step; 0 writes none."""
    ranks: list[NonNegativeInt] = [0]
    """The ranks that write them."""


@dataclasses.dataclass(frozen=True)
class Given:
    """The dotted keys that were set, by where. Two configs with the same values are equal all the same."""

    in_files: tuple[frozenset[str], ...] = dataclasses.field(default=(), compare=False)
    """A base comes before the file that extends it."""
    as_overrides: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def precedence(self, key: str) -> int:
        """0 for a default. It is higher in a file than in its base, and highest for an override."""
        places = enumerate((*self.in_files, self.as_overrides), 1)
        return max((number for number, keys in places if key in keys), default=0)


class Config(Section):
    run: RunConfig = Field(default_factory=RunConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    float8: Float8Config = Field(default_factory=Float8Config)
    parallelism: ParallelismConfig = Field(default_factory=ParallelismConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    metrics: MetricsConfig = Field(default_factory=MetricsConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    profile: ProfileConfig = Field(default_factory=ProfileConfig)

    _given: Given = Given()

    @property
    def given(self) -> Given:
        return self._given

    def samples_health(self, step: int) -> bool:
        interval = self.metrics.health_interval if self.float8.enabled else 0
        # The first step too: if a sample does not fit in memory, that shows at once.
        return interval > 0 and (step == 1 or step % interval == 0)


def settings() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dotted key with its JSON schema."""
    schema = Config.model_json_schema()
    # Pydantic reads the docstrings of a dataclass's own fields only.
    inherited = pydantic.create_model("Inherited", __config__=_RULES, shape=Architecture).model_json_schema()
    schema["$defs"]["ModelConfig"]["properties"] |= inherited["$defs"]["Architecture"]["properties"]

    def walk(prefix: str, section: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, entry in section["properties"].items():
            entry = schema["$defs"].get(entry.get("$ref", "").rpartition("/")[2], {}) | entry
            if "properties" in entry:
                yield from walk(f"{prefix}{name}.", entry)
            else:
                yield prefix + name, entry

    return walk("", schema)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """`source` is a TOML file or the name of a shipped config. `overrides` has dotted keys."""
    files = read_with_bases(source)
    tree = functools.reduce(merged, (file.tree for file in files))
    given = Given(tuple(frozenset(flatten(file.tree)) for file in files), frozenset(flatten(overrides or {})))
    if len(files) > 1 and "run.dir" not in given.in_files[-1] and isinstance(tree.get("run", {}), dict):
        tree = merged(tree, {"run": {"dir": _dir_beside_bases(files)}})
    for key, value in (overrides or {}).items():
        *sections, name = key.split(".")
        table = tree
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise UserError(f"Cannot set {key}: {section} is not a table in {source}")
        table[name] = value
    try:
        config = Config.model_validate(tree)
    except pydantic.ValidationError as error:
        faults = "".join(f"\n  {_explain(fault)}" for fault in error.errors())
        raise UserError(f"The config {source} cannot be used:{faults}") from None
    config._given = given
    return config


def _dir_beside_bases(files: list[ConfigFile]) -> str:
    """In the folder of a base, an experiment would resume that run and prune its checkpoints."""
    folders: list[Path] = []
    for file in files:
        if (own := flatten(file.tree).get("run.dir")) or not folders:
            folder = Path(str(own or RunConfig().dir))
        else:
            folder = folders[-1].parent / file.path.stem
            while folder in folders:
                folder = folder.with_name(f"{folder.name}-extended")
        folders.append(folder)
    return str(folders[-1])


def _explain(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if key in _REMOVED:
        return f"{key}: this setting was removed, as {_REMOVED[key]}. Delete it; a run that had it resumes."
    if fault["loc"][-1:] == ("extends",):
        return f"{key}: extends belongs at the top of a config file, before its first [section]"
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        known = [name for name, _ in settings()] + list(Config.model_fields)
        same_name = [name for name in known if name.endswith(f".{fault['loc'][-1]}")]
        guesses = same_name or difflib.get_close_matches(key, known, n=1)
        return f"{key}: no such setting" + (f"; did you mean {' or '.join(guesses)}?" if guesses else "")
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    return f"{key}: {fault['msg']}, not {fault['input']!r}"
