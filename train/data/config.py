"""The [data] section of a config."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from .formats import Format

# A source takes these from [data] unless it sets them itself.
_EXAMPLE_COLUMNS = {"messages_column", "prompt_column", "completion_column"}
_INHERITED = {
    "text_column",
    "format",
    "exclude",
    "allow_nul",
    "repeat_links",
    "token_bits",
    "document_end_id",
} | _EXAMPLE_COLUMNS


class _Location(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str | None = Field(
        default=None,
        min_length=1,
        description="Text, tables or tokens, as a file, folder or glob; or a folder of prepared shards.",
    )
    dataset: str | None = Field(
        default=None, min_length=1, description="A Hugging Face dataset, in place of path."
    )
    dataset_config: str | None = Field(default=None, description="The dataset's configuration (subset).")
    dataset_revision: str | None = Field(default=None, description="The dataset's branch, tag or commit.")
    dataset_split: str = Field(default="train", description="The dataset's split to train on.")
    text_column: str = Field(
        default="text", description="The column that holds the text or the ids, where there are columns."
    )
    messages_column: str | None = Field(
        default=None,
        description="The column of conversations to fine-tune on. Default: messages.",
    )
    prompt_column: str | None = Field(
        default=None, description="The column of prompts to fine-tune on. Default: prompt."
    )
    completion_column: str | None = Field(
        default=None, description="The column of their completions. Default: completion."
    )
    format: Format | None = Field(default=None, description="The format of files whose suffix does not say.")
    exclude: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description='Globs of the names of files and folders to leave out, such as ["*.log"].'
    )
    allow_nul: bool = Field(default=False, description="Read text files although they hold NUL bytes.")
    repeat_links: bool = Field(default=False, description="Read a file once for each link that leads to it.")
    token_bits: int | None = Field(
        default=None,
        description="The width of an id in a flat .bin. Default: 16, or 32 for a vocabulary above 65,536.",
    )
    document_end_id: int | None = Field(
        default=None,
        ge=0,
        description="The id that ends a document in a .bin or .npy. Default: the tokenizer's end token.",
    )

    @field_validator("token_bits")
    @classmethod
    def _is_a_width(cls, bits: int | None) -> int | None:
        if bits not in (None, 8, 16, 32, 64):
            raise ValueError(f"choose 8, 16, 32 or 64, not {bits}")
        return bits

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if self.path and self.dataset:
            raise ValueError("set path or dataset, not both")
        if self.messages_column and (self.prompt_column or self.completion_column):
            raise ValueError("set messages_column, or prompt_column and completion_column, not both")
        if (self.prompt_column or "prompt") == (self.completion_column or "completion"):
            raise ValueError("prompt_column and completion_column must differ")
        if not self.dataset and (self.dataset_config or self.dataset_revision):
            raise ValueError("dataset_config and dataset_revision need dataset")
        if not (self.dataset or self.path) and self.dataset_split != "train":
            raise ValueError("dataset_split needs dataset, or the path of a saved one")
        return self

    @property
    def names_text_column(self) -> bool:
        """The default does not choose between a row's text and its other readings."""
        return "text_column" in self.model_fields_set or self.text_column != "text"

    def example_settings(self) -> dict[str, str]:
        """Those that name the columns of examples, if any are set."""
        return {key: name for key, name in self.model_dump(include=_EXAMPLE_COLUMNS).items() if name}


class SourceConfig(_Location):
    """One part of a mixture."""

    weight: float = Field(
        default=1.0,
        gt=0,
        allow_inf_nan=False,
        description="This source's share of samples, relative to the others.",
    )

    @model_validator(mode="after")
    def _names_a_place(self) -> Self:
        if not (self.path or self.dataset):
            raise ValueError("a source needs path or dataset")
        return self


class DataConfig(_Location):
    """What to train on."""

    sources: list[SourceConfig] = Field(
        default_factory=list, description="Several sources mixed by weight, in place of path or dataset."
    )
    standard_library: bool = Field(
        default=False, description="With no path, dataset or sources, train on Python's own modules."
    )
    validation_path: str | None = Field(
        default=None,
        min_length=1,
        description="Held-out text for the validation loss, in any form that path takes.",
    )
    validation_split: str | None = Field(
        default=None, min_length=1, description="The dataset's held-out split, in place of validation_path."
    )
    validation_format: Format | None = Field(
        default=None, description="As format, for validation_path. Default: format."
    )
    allow_overlap: bool = Field(default=False, description="Validate on data that is trained on as well.")
    mask_documents: bool | None = Field(
        default=None,
        description="Keep the documents in a sequence from seeing each other. Default: when fine-tuning.",
    )
    tokenizer: str = Field(
        default="bytes",
        min_length=1,
        description='"bytes", or the name or folder of a Hugging Face tokenizer.',
    )
    cache_dir: str | None = Field(
        default=None,
        min_length=1,
        description="Where token shards are kept. Default: ~/.cache/fp8dist/tokens.",
    )

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.sources and (self.path or self.dataset):
            raise ValueError("sources takes the place of path and dataset: set only one of the three")
        if self.validation_split and not (self.dataset or self.path):
            raise ValueError(
                "validation_split needs dataset, or the path of a saved one; for files, set validation_path"
            )
        if self.validation_split and self.validation_path:
            raise ValueError("set validation_path or validation_split, not both")
        return self

    @model_validator(mode="after")
    def _sources_inherit(self) -> Self:
        self.sources = [
            source.model_copy(update=self._given(_INHERITED - _own_settings(source)))
            for source in self.sources
        ]
        return self

    def training_sources(self) -> list[SourceConfig]:
        """Every source to train on, however it was written. Empty if none was named."""
        if self.path or self.dataset:
            return [SourceConfig(**self._given(set(_Location.model_fields)))]
        return self.sources

    def validation_source(self) -> SourceConfig | None:
        if self.validation_path:
            settings = self._given(_INHERITED)
            settings["format"] = self.validation_format or self.format
            return SourceConfig(path=self.validation_path, **settings)
        if self.validation_split:
            return self.training_sources()[0].model_copy(update={"dataset_split": self.validation_split})
        return None

    def _given(self, keys: set[str]) -> dict[str, Any]:
        return self.model_dump(include=keys, exclude_unset=True)


def _own_settings(source: SourceConfig) -> set[str]:
    """A source that names any column of its own takes no columns of examples from [data]."""
    given = source.model_fields_set
    return given | _EXAMPLE_COLUMNS if given & {"text_column", *_EXAMPLE_COLUMNS} else given
