"""Everything before the first step and after the last. What can be refused is refused first."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch

import fp8dist
from fp8dist.cast.hardware import NoCompiler

from .checkpoint.manager import Checkpoints
from .checkpoint.source import Source, check_start, find_source
from .checkpoint.state import TrainingState
from .config import Config
from .errors import UserError
from .hub.description import Description
from .hub.pretrained import load_pretrained, weights_digest
from .hub.resolve import check_same_origin, describe_settings, resolve
from .initialize import initialize_weights
from .model import LanguageModel
from .report.console import logging_to
from .report.json_lines import StepLog, read_rows
from .report.reporter import Reporter
from .run.build import build_model, compute_dtype, distribute, optimizer_for
from .run.capacity import check_fits
from .run.continuation import Progress, check_resumes, check_same_model
from .run.directory import RunDirectory
from .run.environment import hardware, versions
from .run.feed import open_feed
from .run.job import Job, choose_device, join_job, launched_ranks
from .run.layout import choose_layout
from .run.record import RunRecord
from .run.signals import stop_requests
from .trainer import Trainer

logger = logging.getLogger(__name__)


def train(config: Config) -> None:
    """Runs or resumes the run that `config` describes. Every rank calls it."""
    with open_run(config) as (trainer, resumed_step):
        if resumed_step < config.training.steps:
            trainer.train(resumed_step)
        else:
            logger.info(
                "Nothing to do: %s is at step %d already. Raise training.steps, or choose another run.dir.",
                trainer.run.path,
                resumed_step,
            )


def prepare(config: Config) -> str:
    """Does the work on the data that `train` would, and says what the run will make of it."""
    config = resolve(config)
    source = find_source(config)
    with logging_to(None, rank=0):
        feed = open_feed(config)
    fingerprint = feed.corpus.fingerprint
    record = RunRecord(id="", config=config.model_dump(mode="json"), data_fingerprint=fingerprint)
    progress = source.progress_of(record) if source else Progress()
    summary = feed.summary(progress.batches_by(config.training.steps))
    return f"{summary}\nThe data is ready. Its fingerprint is {fingerprint}."


@contextmanager
def open_run(config: Config) -> Iterator[tuple[Trainer, int]]:
    """A trainer that is ready to go, and the step that it resumed from."""
    began = time.perf_counter()
    rank = int(os.environ.get("RANK", "0"))
    with ExitStack() as stack:
        stack.enter_context(logging_to(None, rank))
        asked, config = config, resolve(config)
        source = _checked_source(config)
        layout = choose_layout(config, launched_ranks())
        device = choose_device(config.training.device)
        check_fits(config, layout, device)
        _configure_torch(config)
        if device.type == "cuda":
            _check_kernels(device)
        model = build_model(config)
        run = RunDirectory(config.run.dir)
        run.check_writable()

        # These may take hours, so they come before the process group and its time-outs.
        feed = open_feed(config, layout.dp_rank(rank), layout.dp)
        corpus, batches, validation = feed
        description = Description(config, corpus.known_tokenizer, source)
        pretrained_digest = source.record.pretrained_digest if source else ""
        if config.model.init_from and not source:
            pretrained_digest = weights_digest(config.model.init_from)

        job = stack.enter_context(join_job(layout, device, timedelta(seconds=config.run.timeout_seconds)))
        stop_signal = stack.enter_context(stop_requests())
        record = RunRecord(
            id=job.id,
            config=config.model_dump(mode="json"),
            data_fingerprint=corpus.fingerprint,
            versions=versions(),
            hardware=hardware(job),
            started_from=source.started_from if source else "",
            pretrained_digest=pretrained_digest,
        )
        stack.callback(run.release)
        if earlier := job.team.first(run.claim):
            check_resumes(config, record, earlier, run.path)
            record.id = earlier.id
        job.team.first(lambda: run.announce(job.id))
        job.team.each(lambda: run.check_shared(job.id, min(90, config.run.timeout_seconds / 2)))
        stack.enter_context(logging_to(run.log, rank))
        _log_summary(config, job, model)
        if config.model.init_from:
            logger.info("%s", describe_settings(asked, config))

        distribute(model, config, job.mesh, device)
        optimizer = optimizer_for(model, config)
        state = TrainingState(model, optimizer)
        checkpoints = Checkpoints(config, job, state, record)
        progress = checkpoints.resume(source.start if source else None)
        step = checkpoints.saved_step
        logger.info("%s", feed.summary(progress.batches_by(config.training.steps)))
        if step:
            verb = f"Started from {config.run.start_from} at" if checkpoints.start_step else "Resumed from"
            changes = record.changes_since(source.record).values() if source else ()
            logger.info("%s", "\n  ".join([f"{verb} step {step}", *changes]))
        elif config.model.init_from:
            job.team.each(lambda: load_pretrained(model, config.model.init_from))
        else:
            initialize_weights(model, config.training.seed)

        reporter = None

        def start_reporting() -> None:
            nonlocal reporter
            if checkpoints.start_step or not step:
                _set_logs_aside(run, step)
            run.describe(record, description.write)
            reporter = stack.enter_context(
                Reporter(config, run, record, device, layout.ranks, step, progress.token_offset)
            )
            logger.info("Ready after %.1f s", time.perf_counter() - began)

        if step < config.training.steps:
            job.team.first(start_reporting)
        lag = 1 if device.type == "cuda" else 0
        parts = (model, optimizer, batches, validation, checkpoints, progress, reporter, stop_signal, lag)
        yield Trainer(config, job, run, *parts), step


def _checked_source(config: Config) -> Source | None:
    if source := find_source(config):
        check_start(config, source)
        check_same_model(config, source.record, source.folder, is_new_run=source.start is not None)
        check_same_origin(config, source)
    return source


def _set_logs_aside(run: RunDirectory, step: int) -> None:
    """Of an attempt that ended before its first checkpoint."""
    if run.metrics.exists() and (rows := read_rows(run.metrics)):
        logger.warning(
            "%s has metrics up to step %d, but no checkpoint. Training starts again at step %d, "
            "and those metrics move to metrics.superseded.",
            run.path,
            rows[-1]["step"],
            step + 1,
        )
        for path in (run.metrics, run.health):
            StepLog(path, resumed_step=0).close()


def _configure_torch(config: Config) -> None:
    if config.training.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _check_kernels(device: torch.device) -> None:
    try:
        fp8dist.to_float8(torch.ones(16, 16, device=device))
    except NoCompiler as error:
        raise UserError(str(error)) from None


def _log_summary(config: Config, job: Job, model: LanguageModel) -> None:
    training, layout = config.training, job.layout
    parameters = sum(parameter.numel() for parameter in model.parameters())
    origin = f" from {config.model.init_from}" if config.model.init_from else ""
    shape = config.model
    logger.info(
        "%s",
        f"Model: {parameters:,} parameters{origin}; {shape.n_layers} layers, width {shape.dim}, "
        f"{shape.n_heads} heads, {shape.n_kv_heads} kv heads, feed-forward {shape.ffn_dim}, "
        f"vocabulary {shape.vocab_size}",
    )
    logger.info(
        "Ranks: %s on %s, computing in %s", layout, job.device.type, compute_dtype(config, job.device)
    )
    logger.info(
        "A step: %d sequences of %d tokens, in %d micro-batch(es) of %d a rank",
        training.global_batch,
        training.seq_len,
        training.global_batch // layout.dp // layout.micro_batch,
        layout.micro_batch,
    )
    if config.float8.enabled:
        head = "in FP8 for backward only" if config.float8.head else "in high precision"
        logger.info("FP8 is on, with the output head %s.\n%s", head, fp8dist.describe(model))
    else:
        logger.info("FP8 is off")
