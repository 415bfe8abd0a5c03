"""Runs each job in a process of its own: many compile at once, and then each is timed alone.

A process keeps what it compiled, so its turn on the GPU is short. Contenders share no compiler state, and a
hang or a CUDA fault costs one job.
"""

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol

import torch

# What a waiting process holds on the GPU.
_CONTEXT_BYTES = 0.8e9


class Job(Protocol):
    def load(self) -> None:
        """Imports what the job needs, and leaves the GPU alone."""

    def warm_up_bytes(self) -> list[float]:
        """An estimate of the GPU memory that each stage of the warm-up takes."""

    def warm_up(self, device: str, stage: int) -> None: ...

    def run(self, device: str) -> dict[str, Any]: ...


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


def _serve(job: Job, connection: Connection, compile_threads: int) -> None:
    from torch._inductor import config

    config.compile_threads = compile_threads
    # Spares each process the trial builds by which Inductor confirms the CPU's vector units.
    config.cpp.vec_isa_ok = True
    job.load()
    while True:
        method, args = connection.recv()
        try:
            outcome = Outcome(getattr(job, method)(*args))
        except Exception:
            outcome = Outcome(error=traceback.format_exc())
        gc.collect()
        torch.cuda.empty_cache()
        connection.send(outcome)


class _Worker:
    def __init__(self, job: Job, compile_threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, self.stages = job, deque(enumerate(job.warm_up_bytes()))
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs, compile_threads))
        self.process.start()
        theirs.close()

    def ask(self, method: str, *args: Any) -> None:
        with contextlib.suppress(OSError):  # `answer` reports a process that has died
            self.connection.send((method, args))

    def answer(self, seconds: float) -> Outcome | None:
        """None if there is none in time."""
        ready = wait([self.connection, self.process.sentinel], max(seconds, 0))
        if not ready:
            return None
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        self.process.join(5)
        return Outcome(error=f"the process ended with code {self.process.exitcode}")

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def _warm_up(wave: Sequence[_Worker], device: str, deadline: float) -> dict[_Worker, str]:
    """Runs as many stages at once as the cores and the GPU's memory allow. Returns the failures,
    with no message for those that ran out of time.

    Inductor picks a kernel's configuration by its least time, which these brief neighbours seldom disturb.
    """
    room = float("inf")
    if device == "cuda":
        room = 0.9 * torch.cuda.get_device_properties(0).total_memory - len(wave) * _CONTEXT_BYTES
    busy: dict[_Worker, float] = {}
    failures = {}
    while (unfinished := [w for w in wave if w.stages and w not in failures]) and time.monotonic() < deadline:
        for worker in sorted(set(unfinished) - set(busy), key=lambda w: (w.stages[0][1], wave.index(w))):
            stage, size = worker.stages[0]
            if not busy or (len(busy) < (os.cpu_count() or 1) and sum(busy.values()) + size <= room):
                worker.ask("warm_up", device, stage)
                busy[worker] = size
        wait([worker.connection for worker in busy], 1)
        for worker in list(busy):
            if (outcome := worker.answer(0)) is not None:
                del busy[worker]
                worker.stages.popleft()
                if outcome.error:
                    failures[worker] = outcome.error
                    worker.end()
    return failures | dict.fromkeys(unfinished, "")


def run_jobs(
    jobs: Sequence[Job], device: str, deadline: float, processes: int, job_seconds: float = 90
) -> Iterator[tuple[Job, Outcome]]:
    """Yields outcomes until the deadline. A job that fails in its warm-up has a second try, a wave later."""
    threads = max(3, (os.cpu_count() or 1) // min(processes, len(jobs) or 1))
    queue, tried = deque(jobs), set()
    wave: deque[_Worker] = deque()
    next_wave: list[_Worker] = []

    def start_next(count: int) -> None:
        for _ in range(min(count, len(queue), processes - len(next_wave))):
            next_wave.append(_Worker(queue.popleft(), threads))

    try:
        while (queue or next_wave) and time.monotonic() < deadline:
            start_next(processes)
            wave, next_wave, started = deque(next_wave), [], time.monotonic()
            # Slow compilation must leave time to measure those that are ready.
            reserve = min(8 * len(wave), (deadline - started) / 2)
            failures = _warm_up(wave, device, deadline - reserve)
            ready = len(wave) - len(failures)
            print(f"Warmed up {ready} of {len(wave)} jobs in {time.monotonic() - started:.0f} s", flush=True)
            for worker, error in reversed(failures.items()):
                worker.end()
                wave.remove(worker)
                if str(worker.job) not in tried:
                    tried.add(str(worker.job))
                    queue.appendleft(worker.job)
                if error:
                    yield worker.job, Outcome(error=error)

            crowded_out = set()
            while wave and (left := deadline - time.monotonic()) > 0:
                worker = wave[0]
                worker.ask("run", device)
                outcome = worker.answer(min(left, job_seconds))
                if outcome is None and left <= job_seconds:
                    return
                outcome = outcome or Outcome(error=f"no result after {job_seconds:g} s")
                if (
                    "OutOfMemoryError" in (outcome.error or "")
                    and worker not in crowded_out
                    and len(wave) > 1
                ):
                    crowded_out.add(worker)
                    wave.rotate(-1)  # by then the others have left the GPU
                    continue
                wave.popleft().end()
                start_next(1)  # one at a time, so that their imports do not crowd the cores
                yield worker.job, outcome
    finally:
        for worker in (*wave, *next_wave):
            worker.end()
