"""The loss is the mean over the counted labels of the global batch, however that is divided."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fp8dist_train.batch import NOT_COUNTED
from fp8dist_train.parallelize import apply_fsdp, apply_tensor_parallel
from fp8dist_train.step import compute_gradients, mean_loss
from tests.ranks import run_on_ranks

from .model.test_documents import LAYOUTS, gradients, llama, one_by_one, packed


def uneven_batch():
    """Of 8 sequences, the first half counts no label, and the next counts two."""
    batch = packed([row for layout in LAYOUTS for row in layout])
    batch.labels[:4] = NOT_COUNTED
    batch.labels[4] = torch.tensor([7, 9] + [NOT_COUNTED] * 14)
    return batch


@pytest.mark.parametrize("micro_batch", [1, 2, 8])
def test_any_micro_batch(micro_batch):
    model, batch = llama(), uneven_batch()
    loss, expected = one_by_one(model, batch)
    assert mean_loss(model, batch.split(micro_batch)).item() == pytest.approx(loss, rel=1e-6)
    assert compute_gradients(model, batch, micro_batch).item() == pytest.approx(loss, rel=1e-6)
    assert (gradients(model) - expected).norm() < 1e-5 * expected.norm()


def test_a_batch_with_nothing_to_count_has_zero_gradients():
    model = llama()
    assert compute_gradients(model, uneven_batch()[:4], 2) == 0
    assert not gradients(model).any()


def _on_meshes(meshes):
    batch = uneven_batch()
    loss, expected = one_by_one(llama(), batch)
    for replicate, shard, tp in meshes:
        mesh = init_device_mesh("cpu", (replicate, shard, tp), mesh_dim_names=("replicate", "shard", "tp"))
        model = llama(activation_checkpointing="full" if tp > 1 else "none")
        if tp > 1:
            apply_tensor_parallel(model, mesh["tp"])
        apply_fsdp(model, mesh["replicate", "shard"] if replicate > 1 else mesh["shard"], torch.float32)
        mine = batch.split(len(batch) // (replicate * shard))[dist.get_rank() // tp]

        part = compute_gradients(model, mine, 1)
        dist.all_reduce(part)
        assert part.item() / mesh.size() == pytest.approx(loss, rel=1e-6)
        whole = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
        assert (whole - expected).norm() < 1e-5 * expected.norm()
        assert mean_loss(model, mine.split(2)).item() == pytest.approx(loss, rel=1e-6)


def test_two_ranks_of_which_one_counts_nothing():
    run_on_ranks(2, _on_meshes, [(1, 2, 1), (2, 1, 1), (1, 1, 2)])


@pytest.mark.slow
def test_hsdp_and_fsdp_over_tensor_parallel():
    run_on_ranks(4, _on_meshes, [(2, 2, 1), (1, 2, 2)])
