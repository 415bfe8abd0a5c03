"""Whether one run may go on from another, and what it takes over."""

import shlex

import pydantic

from ..config import Config, flatten
from ..data import ways_to_earlier_tokens
from ..errors import UserError
from .record import RunRecord
from .watch import LossWatch

ROPE_KEYS = ("model.rope_theta", "model.rope_scaling.")
_MODEL_KEYS = ("model.", "optimizer.name")
_DATA_ORDER_KEYS = ("training.seed", "training.seq_len", "training.global_batch", "data fingerprint")


class Progress(pydantic.BaseModel):
    """What a checkpoint holds beside its tensors and its step."""

    batch_offset: int = 0
    token_offset: int = 0
    """Tokens trained on, less what the steps so far would make at today's size."""
    watch: LossWatch | None = None

    def batch_of(self, step: int) -> int:
        """Steps count from 1, and batches from 0."""
        return step - 1 + self.batch_offset

    def batches_by(self, step: int) -> int:
        """Those of today's data that are read once `step` is done."""
        return max(0, self.batch_of(step + 1))

    def continued(self, step: int, earlier: RunRecord, record: RunRecord, is_new_run: bool) -> "Progress":
        """The progress of `record`, which goes on from `step` of `earlier`."""
        changed = [
            key for key in record.changes_since(earlier) if key.startswith(_DATA_ORDER_KEYS + ROPE_KEYS)
        ]
        if not changed:
            return self
        before, after = earlier.config["training"], record.config["training"]
        tokens_before, tokens_after = (each["global_batch"] * each["seq_len"] for each in (before, after))
        batch_offset = self.batch_offset
        if is_new_run:
            # Another order of samples starts at its beginning, and the same order at its next whole batch.
            same_order = all(key.startswith(("training.global_batch", *ROPE_KEYS)) for key in changed)
            samples = self.batches_by(step) * before["global_batch"] if same_order else 0
            batch_offset = -(-samples // after["global_batch"]) - step
        return Progress(
            batch_offset=batch_offset, token_offset=self.token_offset + step * (tokens_before - tokens_after)
        )


def check_same_model(config: Config, earlier: RunRecord, where: object, is_new_run: bool = False) -> None:
    """A new run may change RoPE. What `model.init_from` names is checked by its weights, not its spelling."""
    before, after = flatten(earlier.config), flatten(config.model_dump(mode="json"))
    exempt = ("model.init_from", *(ROPE_KEYS if is_new_run else ()))
    changed = [
        key
        for key, value in after.items()
        if key.startswith(_MODEL_KEYS) and not key.startswith(exempt) and before.get(key, value) != value
    ]
    if not changed:
        return
    if all(key.startswith(ROPE_KEYS) for key in changed):
        flags = shlex.join(word for key in changed for word in (f"--{key}", str(before[key])))
        remedy = f"To resume, pass {flags}. To change RoPE, use run.start_from and another run.dir."
    elif is_new_run:
        remedy = "Give the settings that it was trained with. Of the model's, only RoPE's may change."
    else:
        remedy = "Choose another run.dir."
    changes = [f"{key} was {before[key]!r}, and is now {after[key]!r}" for key in changed]
    raise different_model(where, changes, remedy)


def different_model(where: object, changes: list[str], remedy: str) -> UserError:
    return UserError(
        "\n  ".join([f"{where} holds a different model:", *changes]) + f"\nNothing was changed. {remedy}"
    )


def check_resumes(config: Config, record: RunRecord, earlier: RunRecord, where: object) -> None:
    check_same_model(config, earlier, where)
    changes = [text for key, text in record.changes_since(earlier).items() if key in _DATA_ORDER_KEYS]
    if changes and not config.run.allow_data_change:
        if record.data_fingerprint != earlier.data_fingerprint:
            changes += ways_to_earlier_tokens(config.data, earlier.data_fingerprint)
        raise UserError(
            "\n  ".join(
                [f"{where} holds a run on different data, so samples would be repeated or missed:", *changes]
            )
            + "\nChoose another run.dir, with run.start_from to go on from a checkpoint; "
            "or pass --run.allow_data_change true to resume all the same."
        )
