"""Kills a training job at random moments, and checks that nothing is lost.

    python benchmarks/faults.py --kills 20 --recipe delayed [--section.key value ...]

One run trains undisturbed. A second gets SIGKILL again and again: the whole job, after which the same
command is run again, or one rank, after which `torchrun --max-restarts` has to carry on. Every other kill
is aimed at a checkpoint that is being written. Both runs must log the same losses, bit for bit, each step
once, and end with the same weights and optimizer state.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE_SECONDS = 300
STEPS_BETWEEN_KILLS = 6


def logged(run_dir: Path) -> list[tuple[int, float]]:
    path = run_dir / "metrics.jsonl"
    complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(row["step"], row["loss"]) for row in map(json.loads, complete_lines)]


def final_checksums(run_dir: Path) -> dict[str, list[int]]:
    manifest = json.loads(max(run_dir.glob("checkpoints/step-*[0-9]/manifest.json")).read_text())
    tensors = manifest["contents"]["tensors"]
    return {name: [chunk["crc32"] for chunk in tensor["chunks"]] for name, tensor in tensors.items()}


class Job:
    def __init__(self, run_dir: Path, ranks: int, settings: list[str]) -> None:
        self.run_dir, self.output = run_dir, run_dir.with_suffix(".log")
        self.command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        self.command += [f"--nproc-per-node={ranks}", "--max-restarts=1000", "-m", "fp8dist_train", "debug"]
        self.command += ["--run.dir", str(run_dir), *settings]

    def start(self) -> None:
        with self.output.open("a") as output:
            self.launcher = psutil.Popen(self.command, stdout=output, stderr=subprocess.STDOUT)

    def kill_everything(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.launcher.suspend()  # Or it could start a rank that the list below misses.
            for process in [*self.launcher.children(recursive=True), self.launcher]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.launcher.wait()

    def starts(self) -> int:
        return self.output.read_text().count("Ready after")

    def is_saving(self) -> bool:
        drafts = self.run_dir.glob("checkpoints/*.partial-*")
        # Old checkpoints also take this name, on their way out.
        newest = max((path.name for path in self.run_dir.glob("checkpoints/step-" + "[0-9]" * 8)), default="")
        return any(draft.name > newest for draft in drafts)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The job ended or hung:\n{self.output.read_text()[-4000:]}")
            time.sleep(0.002)

    def finish(self) -> None:
        if self.launcher.wait(timeout=4 * PATIENCE_SECONDS):
            raise RuntimeError(f"The job failed:\n{self.output.read_text()[-4000:]}")


def disturb(job: Job, kills: int, chance: random.Random) -> Counter[str]:
    tally: Counter[str] = Counter()
    starts = 0
    for kill in range(kills):
        if kill % 5 == 4:
            moment = "start-up"
            job.wait_until(lambda: bool(job.launcher.children()))
            time.sleep(chance.uniform(0, 4))
        else:
            job.wait_until(lambda: job.starts() > starts)  # noqa: B023
            target = len(logged(job.run_dir)) + chance.randint(1, STEPS_BETWEEN_KILLS)
            job.wait_until(lambda: len(logged(job.run_dir)) >= target)  # noqa: B023
            if kill % 2:
                job.wait_until(job.is_saving)
            time.sleep(chance.uniform(0, 0.05))
            moment = "a save" if job.is_saving() else "a step"
        ranks = job.launcher.children()
        victim = "one rank" if ranks and moment != "start-up" and chance.random() < 0.5 else "the whole job"
        if victim == "one rank":
            chance.choice(ranks).kill()
            starts = job.starts()
        else:
            job.kill_everything()
            starts = job.starts()
            job.start()
        tally[f"{victim}, during {moment}"] += 1
        print(f"kill {kill + 1}: {victim}, during {moment}, at step {len(logged(job.run_dir))}", flush=True)
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--recipe", default="delayed", help="Default: delayed, which has the most state.")
    parser.add_argument("--seed", type=int, default=0, help="Of the moments chosen.")
    options, overrides = parser.parse_known_args()
    steps = (options.kills + 2) * (STEPS_BETWEEN_KILLS + 6)
    settings = [f"--training.steps={steps}", f"--float8.recipe={options.recipe}", "--checkpoint.interval=4"]
    settings += ["--training.deterministic=true", *overrides]

    with tempfile.TemporaryDirectory() as folder:
        calm, disturbed = (Job(Path(folder, name), options.ranks, settings) for name in ("calm", "disturbed"))
        for job in (calm, disturbed):
            job.start()
            try:
                if job is disturbed:
                    tally = disturb(job, options.kills, random.Random(options.seed))
                job.finish()
            finally:
                job.kill_everything()
        checks = {
            "each_step_once": [step for step, _ in logged(disturbed.run_dir)] == list(range(1, steps + 1)),
            "same_losses": logged(disturbed.run_dir) == logged(calm.run_dir),
            "same_final_state": final_checksums(disturbed.run_dir) == final_checksums(calm.run_dir),
        }
    print(json.dumps({"steps": steps, "recipe": options.recipe, "kills": tally, **checks}, indent=2))
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
