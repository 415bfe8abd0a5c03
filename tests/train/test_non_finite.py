import math

import pytest
import torch

from fp8dist_train.errors import RunFailed
from fp8dist_train.session import open_run, train
from fp8dist_train.shards import local_values
from tests.ranks import run_on_ranks

from .runs import before_step, losses, rows, saved_steps, tiny_config, train_until_signal


def poison(trainer, steps, layer, backward=False):
    """On the last rank only, and for the batches of `steps`, whenever they come."""
    batches = [trainer.batches.at(step - 1).tokens for step in steps]
    armed = []
    trainer.model.register_forward_pre_hook(
        lambda _, inputs: armed.append(any(torch.equal(inputs[0], batch) for batch in batches))
    )

    def spoil(_, __, output):
        factor = math.inf if armed[-1] and trainer.job.rank == trainer.job.layout.ranks - 1 else 1
        if not backward:
            return output * factor
        if output.requires_grad:
            output.register_hook(lambda grad: grad * factor)

    trainer.model.get_submodule(layer).register_forward_hook(spoil)


def train_with_step_3_poisoned(config, layer, backward=False, lag=0):
    with open_run(config) as (trainer, _):
        trainer.lag = lag
        poison(trainer, [3], layer, backward)
        weights = []
        for step in (3, 4, 5):
            parameters = trainer.optimizer.param_groups[0]["params"]
            before_step(
                trainer, step, lambda held=parameters: weights.append(local_values(held[1].detach()).clone())
            )
        trainer.train(0)
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[1], weights[2])


def check_only_step_3_was_skipped(run_dir, place):
    assert [(row["step"], row["skipped"]) for row in rows(run_dir) if "skipped" in row] == [
        (3, f"it first appears in {place}")
    ]
    assert all(math.isfinite(loss) for loss in losses(run_dir)[3:])
    assert "NaN" not in (run_dir / "metrics.jsonl").read_text()


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("recipe", ["none", "rowwise", "delayed"])
def test_a_fault_in_forward_is_skipped_and_named(recipe, lag, tmp_path):
    config = tiny_config(tmp_path / "run", float8__recipe=recipe)
    train_with_step_3_poisoned(config, "blocks.1.attention.qkv", lag=lag)
    check_only_step_3_was_skipped(tmp_path / "run", "the output of blocks.1.attention.qkv")


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_bf16"])
def test_a_fault_in_one_ranks_backward_is_skipped_on_all(optimizer, tmp_path):
    config = tiny_config(tmp_path / "run", optimizer__name=optimizer)
    run_on_ranks(2, train_with_step_3_poisoned, config, "blocks.0.feed_forward.gate_up", True)
    check_only_step_3_was_skipped(tmp_path / "run", "the gradient of blocks.0.feed_forward.gate_up.weight")


@pytest.mark.parametrize("lag", [0, 1])
def test_several_in_a_row_stop_the_run_and_spare_the_last_good_checkpoint(lag, tmp_path):
    config = tiny_config(
        tmp_path / "run", training__steps=20, training__max_skipped_steps=3, checkpoint__keep=1
    )
    with open_run(config) as (trainer, _):
        trainer.lag = lag
        poison(trainer, range(3, 21), "blocks.0.attention.out")
        with pytest.raises(RunFailed, match=r"3 steps in a row, up to step 5.*blocks\.0\.attention\.out"):
            trainer.train(0)
    assert saved_steps(tmp_path / "run") == ["2"]


def test_a_run_whose_last_step_is_skipped_fails_and_loses_no_update(tmp_path):
    train(tiny_config(tmp_path / "calm"))
    config = tiny_config(tmp_path / "run", checkpoint__keep=1)
    with open_run(config) as (trainer, _):
        poison(trainer, [6], "blocks.0.attention.out")
        with pytest.raises(RunFailed, match=r"(?s)Step 6 was skipped.*resumes from step 5.*back to step 4"):
            trainer.train(0)
    assert saved_steps(tmp_path / "run") == ["4", "5"]
    train(config)
    assert losses(tmp_path / "run") == losses(tmp_path / "calm")
    assert saved_steps(tmp_path / "run") == ["6"]


def diagnosis_of_step_3(run_dir, prepare, **options):
    """`prepare` gets the model, and a function that spoils a tensor whenever the batch is that of step 3."""
    with open_run(tiny_config(run_dir, training__steps=4, **options)) as (trainer, _):
        batch, seen = trainer.batches.at(2).tokens, []
        trainer.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        prepare(trainer.model, lambda tensor: tensor * math.nan if torch.equal(seen[-1], batch) else tensor)
        trainer.train(0)
    ((step, diagnosis),) = [(row["step"], row["skipped"]) for row in rows(run_dir) if "skipped" in row]
    assert step == 3
    return diagnosis


def test_a_fault_of_the_compiler_is_not_called_transient(tmp_path):
    graphs = []

    def miscompile(model, spoil):
        def backend(graph, _):
            graphs.append(graph)
            return lambda *inputs: [spoil(output) for output in graph(*inputs)]

        model.blocks[1].compile(backend=backend, fullgraph=True)

    diagnosis = diagnosis_of_step_3(tmp_path / "run", miscompile)
    assert diagnosis.startswith("it recurs in the loss when the step runs as it did, but not uncompiled")
    assert len(graphs) == 1


@pytest.mark.parametrize("health_interval", [0, 3])
def test_a_fault_that_hooks_would_hide_is_not_called_transient(health_interval, tmp_path):
    def fail_in_backward_unless_watched(model, spoil):
        layer = model.blocks[0].attention.out

        def fault(_, __, output):
            is_as_it_ran = not layer._forward_hooks and (layer.weight_state.probe is not None) == bool(
                health_interval
            )
            if is_as_it_ran and output.requires_grad:
                output.register_hook(spoil)

        model.blocks[0].register_forward_hook(fault)

    diagnosis = diagnosis_of_step_3(
        tmp_path / "run", fail_in_backward_unless_watched, metrics__health_interval=health_interval
    )
    assert diagnosis.startswith("it recurs in the gradient of blocks.0.feed_forward.down.weight when")


def test_a_fault_that_never_recurs_is_called_transient(tmp_path):
    def fail_once(model, spoil):
        def fault(_, __, output):
            if (spoiled := spoil(output)) is not output:
                hook.remove()
            return spoiled

        hook = model.blocks[0].register_forward_hook(fault)

    assert diagnosis_of_step_3(tmp_path / "run", fail_once, float8__recipe="delayed").endswith("transient")


def test_reading_outcomes_a_step_late_changes_nothing(tmp_path):
    train_until_signal(tiny_config(tmp_path / "prompt", checkpoint__interval=0), 4)
    with open_run(tiny_config(tmp_path / "late", checkpoint__interval=0)) as (trainer, _):
        trainer.lag = 1
        before_step(trainer, 3, trainer.stop_signal.set)
        trainer.train(0)
    assert losses(tmp_path / "late") == losses(tmp_path / "prompt")
    assert saved_steps(tmp_path / "late") == ["4"]


def test_a_fault_on_one_tensor_parallel_rank_is_named(tmp_path):
    config = tiny_config(tmp_path / "run", parallelism__tp=2, training__activation_checkpointing="full")
    run_on_ranks(2, train_with_step_3_poisoned, config, "blocks.1.feed_forward.gate_up")
    check_only_step_3_was_skipped(tmp_path / "run", "the output of blocks.1.feed_forward.gate_up")
