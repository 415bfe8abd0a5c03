"""What a run is, as kept in its folder and in each checkpoint, and whether another may continue it."""

from typing import Any

import pydantic

from ..config import flatten
from ..errors import UserError

_MODEL_KEYS = ("model.", "optimizer.name", "data.tokenizer")
_DATA_ORDER_KEYS = ("training.seed", "training.seq_len", "training.global_batch", "data fingerprint")


class RunRecord(pydantic.BaseModel):
    id: str
    """Stays the same across resumes. It is also the id of the wandb run."""
    config: dict[str, Any]
    data_fingerprint: str
    versions: dict[str, str | None] = {}
    hardware: dict[str, Any] = {}
    """Like the versions, of the latest attempt. Release 0.1.0 recorded neither."""

    def changes_since(self, earlier: "RunRecord") -> dict[str, str]:
        """Settings that only one release knows are no change."""
        before, after = (
            flatten(record.config | record.model_dump(include={"versions", "hardware"}))
            | {"data fingerprint": record.data_fingerprint}
            for record in (earlier, self)
        )
        return {
            key: f"{key} was {before[key]!r}, and is now {value!r}"
            for key, value in after.items()
            if before.get(key, value) != value
        }

    def check_continues(self, earlier: "RunRecord", where: object) -> None:
        changes = self.changes_since(earlier)

        def refuse(keys: tuple[str, ...], what: str, remedy: str) -> None:
            if found := [change for key, change in changes.items() if key.startswith(keys)]:
                raise UserError("\n  ".join([f"{where} holds {what}:", *found]) + f"\n{remedy}")

        refuse(_MODEL_KEYS, "a different model", "Nothing was changed. Choose another run.dir.")
        if not self.config["run"]["allow_data_change"]:
            refuse(
                _DATA_ORDER_KEYS,
                "a run on different data, so samples would be repeated or missed",
                "Choose another run.dir, or pass --run.allow_data_change true to resume all the same.",
            )
