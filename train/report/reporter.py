"""What rank 0 tells the user about each step: on the console, in metrics.jsonl and in wandb."""

import logging
import time
from typing import Any, Self

import torch

from ..config import Config, flatten
from ..run.build import compute_dtype
from ..run.directory import RunDirectory
from ..run.record import RunRecord
from .hardware import peak_memory_gib, peak_tflops
from .json_lines import StepLog
from .outcome import Outcome
from .wandb_log import WandbLog

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        config: Config,
        run: RunDirectory,
        record: RunRecord,
        device: torch.device,
        ranks: int,
        step: int,
        token_offset: int,
    ) -> None:
        self.token_offset = token_offset
        self.device, self.steps = device, config.training.steps
        self.tokens_per_step = config.training.global_batch * config.training.seq_len
        peak = config.metrics.peak_tflops or peak_tflops(device, compute_dtype(config, device))
        self.peak_tokens_per_second = (
            ranks * peak * 1e12 / config.model.flops_per_token(config.training.seq_len)
        )
        logger.info("MFU is against %.3g TFLOP/s a rank", peak)
        self.metrics = StepLog(run.metrics, step)
        self.health = StepLog(run.health, step)
        self.wandb = WandbLog(config.wandb, run.path, record)
        self._last_step, self._last_time = step, time.perf_counter()

    def exclude(self, seconds: float) -> None:
        """Leaves a pause, such as a validation, out of the speed."""
        self._last_time += seconds

    def report(self, outcome: Outcome, **extra: Any) -> None:
        step, now = outcome.step, time.perf_counter()
        seconds_per_step = (now - self._last_time) / (step - self._last_step)
        self._last_step, self._last_time = step, now
        speed = self.tokens_per_step / seconds_per_step
        row = {
            "step": step,
            "loss": outcome.loss,
            "lr": outcome.lr,
            "grad_norm": outcome.grad_norm,
            "tokens": self.token_offset + step * self.tokens_per_step,
            "tokens_per_second": speed,
            "mfu": speed / self.peak_tokens_per_second,
            "memory_gib": peak_memory_gib(self.device),
            **extra,
        }
        self.metrics.append(row)
        if outcome.health:
            self.health.append({"step": step, "layers": outcome.health})
        self.wandb.log(step, row | flatten(outcome.health, "fp8/"))
        minutes, seconds = divmod(round((self.steps - step) * seconds_per_step), 60)
        logger.info(
            f"step {step}/{self.steps}  loss {outcome.loss:.4f}  lr {outcome.lr:.2e}  "
            f"grad norm {outcome.grad_norm:.3f}  {speed:,.0f} tokens/s  MFU {row['mfu']:.1%}  "
            f"{row['memory_gib']:.1f} GiB  left {minutes // 60}:{minutes % 60:02}:{seconds:02}"
            + (f"  validation loss {row['validation_loss']:.4f}" if "validation_loss" in row else "")
        )

    def sync(self) -> None:
        """Before a checkpoint, so that the logs never end before the step that a resume starts from."""
        self.metrics.flush(to_disk=True)
        self.health.flush(to_disk=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.metrics.close()
        self.health.close()
        self.wandb.close(failed=error_type is not None)
