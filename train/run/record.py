"""What a run is, as kept in its folder and in each checkpoint."""

from typing import Any

import pydantic

from ..config import flatten


class RunRecord(pydantic.BaseModel):
    id: str
    """Stays the same across resumes. It is also the id of the wandb run."""
    config: dict[str, Any]
    data_fingerprint: str
    versions: dict[str, str | None] = {}
    hardware: dict[str, Any] = {}
    """Like the versions, of the latest attempt. Release 0.1.0 recorded neither."""
    started_from: str = ""
    """The run and the step of `run.start_from`."""
    pretrained_digest: str = ""
    """Of the weights of `model.init_from`."""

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
