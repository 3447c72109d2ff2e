"""Jobs for the tests of the budget. They run on GPUs where the ranks have some."""

import contextlib
import copy

import common
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

STEPS = 5
MICROBATCHES = 3
WHOLE_LOG = {"log_bytes_per_step": 1 << 20}
# Whether a rank's own sum of its microbatches ever exists.
LOOPS = {
    "no_sync": True,
    "no_sync_into_zeros": True,
    "no_sync_and_bucket_views": True,
    "reduced_in_a_hook": True,
    "ddp_reduces_each": False,
    "zeroed_bucket_views": False,
    "fsdp": False,
}


class Net(nn.Module):
    """It overwrites the output of its second layer."""

    def __init__(self, width=16, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            x = x.relu_() if index == 1 else x.tanh()
        return {"loss": x.square().mean()}


def _batches(device, rows, width, microbatches, steps=STEPS):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(steps, microbatches, rows, width, generator=generator).to(device)


def _wrap(net, loop):
    if loop == "fsdp":
        for part in (*net.layers, net):
            fully_shard(part)
    if loop in ("fsdp", "reduced_in_a_hook"):
        return net
    return DistributedDataParallel(net, gradient_as_bucket_view="bucket_views" in loop)


def _unwatched_norms(net, batches, adds_up):
    """By step and site, the norms that plain torch gives."""
    norms = {}
    for step, microbatches in enumerate(batches):

        def note(site, tensor, step=step):
            norms.setdefault((step, site), []).append(tensor.double().norm().item())

        plain = copy.deepcopy(net)
        for index, layer in enumerate(plain.layers):
            layer.register_forward_hook(
                lambda _m, _x, y, i=index, note=note: note(f"layers.{i}", y)
            )
        for left, batch in zip(reversed(range(len(microbatches))), microbatches, strict=True):
            loss = plain(batch)["loss"]
            note("loss", loss)
            loss.backward()
            if not (adds_up and left):
                for name, weight in plain.named_parameters():
                    note(name, weight.grad)
                plain.zero_grad()
    return norms


def accumulate(out, loop):
    """Returns the norms that should be recorded. The weights stay as they are."""
    device = common.join_job()
    net, batches = Net().to(device), _batches(device, 8, 16, MICROBATCHES)
    expected = _unwatched_norms(net, batches, LOOPS[loop])
    model = _wrap(net, loop)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    last = [False]
    for weight in model.parameters() if loop == "reduced_in_a_hook" else ():
        weight.register_post_accumulate_grad_hook(
            lambda p: dist.all_reduce(p.grad) if last[0] else None
        )
    with sdcwatch.watch(model, optimizer, out=out, budget=0.1, verify=0, **WHOLE_LOG):
        for microbatches in batches:
            for index, batch in enumerate(microbatches):
                last[0] = index == MICROBATCHES - 1
                waits = ("no_sync" in loop or "zeroed" in loop) and not last[0]
                with model.no_sync() if waits else contextlib.nullcontext():
                    loss = model(batch)["loss"]
                    loss *= 1  # In place, as a trainer divides it.
                    loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
            optimizer.zero_grad(set_to_none="zero" not in loop)
    return expected


def wide(out, steps=STEPS, nan=None, loop="no_sync", microbatches=1):
    """It has no budget, so all that can be sampled is. Rank 1 makes the `nan` in step 3."""
    device = common.join_job()
    net, batches = Net(512).to(device), _batches(device, 256, 512, microbatches, steps)
    expected = _unwatched_norms(net, batches, True)
    strikes = [False]

    def spoil(tensor):
        if strikes[0]:
            tensor = tensor.clone()
            tensor[200, 7] = torch.nan
        return tensor

    if nan == "forward":
        net.layers[0].register_forward_hook(lambda _module, _inputs, output: spoil(output))
    if nan == "weight_gradient":
        net.layers[0].weight.register_hook(spoil)
    model = _wrap(net, loop)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with sdcwatch.watch(model, optimizer, out=out, budget=0, captures=False, **WHOLE_LOG):
        for step, batch in enumerate(batches):
            for index, microbatch in enumerate(batch):
                strikes[0] = (dist.get_rank(), step, index) == (1, 3, microbatches // 2)
                model(microbatch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    return expected
