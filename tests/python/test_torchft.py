"""Each replica group of torchft is a job by itself, with a process group that reaches others."""

import importlib.util

import common
import pytest
import torch
import torch.distributed as dist
from claims import sites
from jobs import assert_clean, complaints_in, slow, watch_automatically
from loops import adam, start, train
from torch import nn
from torchft_job import STEPS, replica_group

import sdcwatch


def with_a_group_of_its_own():
    batches = start()
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
    model = nn.parallel.DistributedDataParallel(common.GPT(), process_group=group)
    sdcwatch.watch(model, optimizer := adam(model))
    train(model, optimizer, batches, 3)


def test_a_process_group_that_torch_does_not_know_is_no_gap(launch, out):
    launch(1, with_a_group_of_its_own, env={"SDCWATCH_OUT": out})

    assert_clean(out, 3)
    assert "head.weight" in sites(out, "gradient")


@slow
@pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="no torchft")
@pytest.mark.parametrize("ranks", [2, 4])
def test_watching_changes_no_bit_and_healthy_groups_are_clean(launch, out, tmp_path, ranks):
    unwatched = launch(ranks, replica_group, 2, tmp_path / "first")

    watched = launch(
        ranks,
        replica_group,
        2,
        tmp_path / "second",
        (watch_automatically,),
        env={"SDCWATCH_OUT": out},
    )

    assert watched == unwatched
    assert complaints_in(launch.output) == []
    assert assert_clean(out, STEPS)["last_clean_step"] == STEPS - 1
