"""Weights & Biases, on a thread of its own so that neither a stall nor an error there reaches training."""

import logging
import os
import queue
import threading
from pathlib import Path
from typing import Any

from ..config import WandbConfig
from ..run.record import RunRecord
from .console import printable

logger = logging.getLogger(__name__)

_FINISH_SECONDS = 60


class WandbLog:
    def __init__(self, settings: WandbConfig, folder: Path, record: RunRecord) -> None:
        self.settings, self.folder, self.record = settings, folder.resolve(), record
        if settings.mode != "online":
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # Offline mode alone does not turn it off.
        os.environ.setdefault("WANDB_CACHE_DIR", str(self.folder / "wandb" / "cache"))
        os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")
        self._rows: queue.SimpleQueue[tuple[int, dict[str, Any]] | None] = queue.SimpleQueue()
        self._exit_code = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if settings.mode != "disabled":
            import wandb  # Only now: it reads the variables above.

            self._wandb = wandb
            self._thread.start()

    def log(self, step: int, values: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._rows.put((step, values))

    def close(self, failed: bool) -> None:
        if self._thread.is_alive():
            self._exit_code = int(failed)
            self._rows.put(None)
            self._thread.join(_FINISH_SECONDS)

    def _serve(self) -> None:
        try:
            run = self._start()
            while row := self._rows.get():
                run.log(row[1], step=row[0], commit=True)
            run.finish(self._exit_code)
        except Exception as error:
            logger.warning("wandb has stopped, and metrics.jsonl goes on: %s", error)

    def _start(self) -> Any:
        if self.settings.mode == "online":
            try:
                return self._init("online")
            except Exception as error:
                logger.warning("wandb cannot be reached, so it logs offline for `wandb sync`: %s", error)
                self._wandb.teardown()  # The failed attempt still holds the run's id.
        return self._init("offline")

    def _init(self, mode: Any) -> Any:
        return self._wandb.init(
            mode=mode,
            id=self.record.id,
            resume="allow",
            project=self.settings.project,
            entity=self.settings.entity,
            name=printable(self.settings.name or self.folder.name),  # wandb prints it.
            group=self.settings.group,
            tags=self.settings.tags or None,  # Any list would replace the tags of a resumed run.
            dir=self.folder,
            config=self.record.config,
            allow_val_change=True,
            settings=self._wandb.Settings(
                console="off", silent=mode == "offline", finish_timeout=_FINISH_SECONDS / 2
            ),
        )
