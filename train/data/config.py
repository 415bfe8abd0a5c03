"""The [data] section of a config."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class _Location(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str | None = Field(
        default=None,
        min_length=1,
        description="Text, JSON Lines or Parquet, compressed or not, as a file, folder or glob; "
        "or a folder of prepared shards.",
    )
    dataset: str | None = Field(
        default=None, min_length=1, description="A Hugging Face dataset, in place of path."
    )
    dataset_config: str | None = Field(default=None, description="The dataset's configuration (subset).")
    dataset_revision: str | None = Field(default=None, description="The dataset's branch, tag or commit.")
    dataset_split: str = Field(default="train", description="The dataset's split to train on.")
    text_column: str = Field(
        default="text", description="The column that holds the text, where there are columns."
    )

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if self.path and self.dataset:
            raise ValueError("set path or dataset, not both")
        if not self.dataset and (
            self.dataset_config or self.dataset_revision or self.dataset_split != "train"
        ):
            raise ValueError("dataset_config, dataset_revision and dataset_split need dataset")
        return self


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
    """What to train on. With no path, dataset or sources: the Python standard library's sources."""

    sources: list[SourceConfig] = Field(
        default_factory=list, description="Several sources mixed by weight, in place of path or dataset."
    )
    validation_path: str | None = Field(
        default=None,
        min_length=1,
        description="Held-out text for the validation loss, in any form that path takes.",
    )
    validation_split: str | None = Field(
        default=None, min_length=1, description="The dataset's held-out split, in place of validation_path."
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
        if self.validation_split and not self.dataset:
            raise ValueError("validation_split needs dataset; for files, set validation_path")
        if self.validation_split and self.validation_path:
            raise ValueError("set validation_path or validation_split, not both")
        return self

    @model_validator(mode="after")
    def _sources_inherit_the_column(self) -> Self:
        self.sources = [
            source
            if "text_column" in source.model_fields_set
            else source.model_copy(update={"text_column": self.text_column})
            for source in self.sources
        ]
        return self

    def training_sources(self) -> list[SourceConfig]:
        """Every source to train on, however it was written. Empty if none was named."""
        if self.path or self.dataset:
            return [SourceConfig(**self.model_dump(include=set(_Location.model_fields)))]
        return self.sources

    def validation_source(self) -> SourceConfig | None:
        if self.validation_path:
            return SourceConfig(path=self.validation_path, text_column=self.text_column)
        if self.validation_split:
            return self.training_sources()[0].model_copy(update={"dataset_split": self.validation_split})
        return None
