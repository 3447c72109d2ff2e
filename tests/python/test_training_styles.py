"""Each job runs with and without sdcwatch, which must change no bit and find nothing."""

import copy
import functools
import io
import pickle

import common
import pytest
import torch
import torch.distributed as dist
from claims import sites
from jobs import analyze, assert_clean, complaints_in, dump, slow
from loops import adam, bits_of, ddp_job, loss_of, start, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sdcwatch

IMPORTS = ("warm_compiler",)

STEPS = 6
EVERYTHING = 1 << 24  # As log_bytes_per_step, so that no record has to wait for its turn.


@pytest.fixture
def compare(launch, out):
    def run(job, *arguments, steps=STEPS, ranks=2):
        env = {"SDCWATCH_OUT": out, "SDCWATCH_LOG_BYTES_PER_STEP": EVERYTHING}
        unwatched = launch(ranks, job, *arguments, env=env | {"SDCWATCH_DISABLE": 1})
        watched = launch(ranks, job, *arguments, env=env)
        assert watched == unwatched
        assert complaints_in(launch.output) == []
        assert assert_clean(out, steps)["last_clean_step"] == steps - 1
        return watched

    return run


def rows_of(out, kind, site, rank=0):
    return [row for row in dump(out, kind, rank=rank) if row.get("site") == site]


def with_comm_hook(name):
    model, optimizer, batches = ddp_job(gradient_as_bucket_view=True)
    if name == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        model.register_comm_hook(None, getattr(default_hooks, name))
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, STEPS)
    return bits_of(model)


@pytest.mark.parametrize("hook", ["bf16_compress_hook", "powersgd"])
def test_ddp_comm_hooks(compare, out, hook):
    compare(with_comm_hook, hook)

    assert analyze(out)["coverage"]["conservation"]["checked"] == 1


def accumulating():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    norms = []
    for _ in range(STEPS):
        twin = copy.deepcopy(model.module)
        for last in (False, False, True):
            tokens, targets = batches.next()
            common.cross_entropy(twin(tokens), targets).backward()
            with torch.enable_grad() if last else model.no_sync():
                common.cross_entropy(model(tokens), targets).backward()
        norms.append(twin.head.weight.grad.double().norm().item())
        optimizer.step()
        optimizer.zero_grad()
    return bits_of(model), norms


def test_a_ranks_own_sum_of_its_microbatches_is_recorded_under_no_sync(compare, out):
    for rank, (_, norms) in enumerate(compare(accumulating)):
        # The first step does not know which microbatch is the last, and has each running sum.
        rows = rows_of(out, "gradient", "head.weight", rank)[2:]
        assert [row["step"] for row in rows] == list(range(STEPS))
        assert [row["l2_norm"] for row in rows] == pytest.approx(norms, rel=1e-6)


class Experts(nn.Module):
    """Rank 0 never calls the second expert, and rank 1 calls the first with no tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 16, sparse=True)
        self.experts = nn.ModuleList(nn.Linear(16, 256) for _ in range(3))

    def forward(self, tokens):
        x = self.embedding(tokens)
        if dist.get_rank() == 0:
            return self.experts[0](x)
        return self.experts[1](x) + self.experts[0](x[:0]).sum()


def with_idle_experts():
    batches = start()
    model = DistributedDataParallel(Experts(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 30)
    return bits_of(model)


def test_unused_parameters_experts_without_tokens_and_sparse_gradients(compare, out):
    compare(with_idle_experts, steps=30)

    assert sites(out, "gradient") == {"embedding.weight", "experts.0.weight", "experts.0.bias"}


def scaled(fused):
    model, _, batches = ddp_job()
    optimizer = adam(model, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=4)
    norms, scales = [], []
    model.module.head.weight.register_hook(lambda g: norms.append(g.double().norm().item()))
    sdcwatch.watch(model, optimizer)
    for _ in range(16):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batches, size=1)
        scaler.scale(loss).backward()
        scales.append(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    finite = {step: norm / scales[step] for step, norm in enumerate(norms) if norm < float("inf")}
    return bits_of(model), scales, finite


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_under_grad_scaler_is_no_finding_and_norms_are_unscaled(compare, out, fused):
    _, scales, norms = compare(scaled, fused, steps=16)[0]

    rows = rows_of(out, "gradient", "head.weight")
    assert min(scales) < 2**20 and 4 < len(norms) < len(rows) == 16
    assert {step: rows[step]["l2_norm"] for step in norms} == pytest.approx(norms, rel=1e-6)


class Checkpointed(common.GPT):
    reentrant = False

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


class Skipped(nn.Linear):
    """As under torch_remat, its second pass returns a tensor that raises if it is read."""

    def forward(self, x):
        output = super().forward(x)
        if torch._C._current_graph_task_id() == -1:
            return output, output
        storage = torch._C._construct_storage_from_data_pointer(0, x.device, output.nbytes)
        placeholder = torch.empty(0).set_(storage, 0, output.shape, output.stride())
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "it was skipped")
        return placeholder, output


def with_a_placeholder():
    start()
    model = nn.Sequential(Skipped(8, 8))
    model.forward = lambda x: checkpoint(lambda x: model[0](x)[1].sin(), x, use_reentrant=False)
    sdcwatch.watch(model, optimizer := adam(model))
    for _ in range(STEPS):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    return bits_of(model)


def test_a_second_pass_may_return_a_placeholder(compare):
    compare(with_a_placeholder, ranks=1)


def checkpointed(reentrant):
    batches = start()
    Checkpointed.reentrant = reentrant
    gpt = Checkpointed()
    del gpt.position, gpt.norm
    model = DistributedDataParallel(gpt)
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer)
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, batches)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            loss_of(gpt, batches)
    return bits_of(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_neither_recomputing_nor_evaluation_is_recorded(compare, out, reentrant):
    compare(checkpointed, reentrant)

    for kind, site in [("activation", "blocks.1"), ("gradient", "blocks.1.up.weight")]:
        assert [row["step"] for row in rows_of(out, kind, site)] == list(range(STEPS))


class Breaking(common.Block):
    def __call__(self, *arguments):  # As Hugging Face's layers do. The compiler traces through it.
        return super().__call__(*arguments)

    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x * 0.9


def compiled(how, backend="aot_eager"):
    """Returns the weights, and the code of every graph that the compiler made."""
    batches = start()
    gpt = common.GPT(depth=1)
    if how == "with breaks":
        gpt.blocks[0].__class__ = Breaking
    optimizer = adam(gpt)
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compile_ = functools.partial(torch.compile, backend=keep)
    if how != "watched late":
        sdcwatch.watch(gpt, optimizer)
    if how == "per block":
        gpt.blocks[0].compile(backend=keep, fullgraph=True)
        model = DistributedDataParallel(gpt)
    elif how == "around ddp":
        model = compile_(DistributedDataParallel(gpt))
    else:
        model = DistributedDataParallel(compile_(gpt, fullgraph=how != "with breaks"))
    if how == "watched late":
        loss_of(model, batches).backward()
        sdcwatch.watch(model, optimizer)
    if how == "optimizer too":
        optimizer.step = compile_(optimizer.step)
    train(model, optimizer, batches, STEPS)
    return bits_of(model), graphs


@pytest.mark.parametrize(
    ("how", "site"),
    [
        ("whole", "output"),
        pytest.param("watched late", "output", marks=slow),
        pytest.param("around ddp", "output", marks=slow),
        pytest.param("per block", "blocks.0", marks=slow),
        ("with breaks", None),
        pytest.param("optimizer too", "output", marks=slow),
    ],
)
def test_the_compiler_makes_the_same_graphs(compare, out, how, site):
    (_, graphs), _ = compare(compiled, how)

    assert graphs
    assert len(rows_of(out, "gradient", "head.weight")) == STEPS
    assert site is None or len(rows_of(out, "activation", site)) == STEPS


@slow
def test_inductor_computes_the_same_bits(compare):
    compare(compiled, "whole", "inductor")


def two_models(rhythm):
    """`rhythm` steps of the first optimizer, and then one of the second."""
    batches = start()
    models = [DistributedDataParallel(common.GPT(depth=1)) for _ in range(2)]
    optimizers = [adam(models[0]), torch.optim.SGD(models[1].parameters(), lr=0.1, momentum=0.9)]
    sdcwatch.watch(models, optimizers)
    for _ in range(STEPS):
        train(models[0], optimizers[0], batches, rhythm)
        train(models[1], optimizers[1], batches, 1)
    return bits_of(*models)


def test_a_step_ends_when_all_optimizers_have_stepped(compare, out):
    compare(two_models, 1)

    assert {"head.weight:exp_avg", "GPT#1.head.weight:momentum_buffer"} <= sites(out, "replica")


def test_optimizers_may_step_at_different_rates(launch, out):
    launch(2, two_models, 3, env={"SDCWATCH_OUT": out})

    verdict = analyze(out)
    assert verdict["verdict"] == "clean" and verdict["steps"] >= 3 * STEPS


def sharded_state():
    model, _, batches = ddp_job()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, STEPS)
    return bits_of(model)


def test_state_that_an_optimizer_shards_is_no_replica(compare, out):
    compare(sharded_state)

    assert "head.weight" in sites(out, "replica")
    assert not [site for site in sites(out, "replica") if ":" in site]


def resumed(folder, names_optimizer):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer if names_optimizer else None)
    file = folder / f"{dist.get_rank()}.pt"
    if file.exists():
        weights, state = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    train(model, optimizer, batches, STEPS)
    torch.save((model.state_dict(), optimizer.state_dict()), file)


@pytest.mark.parametrize("names_optimizer", [True, False])
def test_a_resumed_job_counts_on_from_its_checkpoint(launch, out, tmp_path, names_optimizer):
    for _ in range(2):
        launch(2, resumed, tmp_path, names_optimizer, env={"SDCWATCH_OUT": out})

    verdict = assert_clean(out, 2 * STEPS)
    assert (verdict["attempts"], verdict["last_clean_step"]) == (2, 2 * STEPS - 1)


def copied():
    model, optimizer, batches = ddp_job()
    gpt = model.module
    watcher = sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 2)
    pickled = pickle.dumps((gpt, optimizer))
    saved = io.BytesIO()
    torch.save(gpt.state_dict(), saved)
    twin, _ = copy.deepcopy((gpt, watcher))
    loss_of(twin, batches).backward()
    torch.fx.symbolic_trace(gpt.blocks[0].up)
    torch.__future__.set_swap_module_params_on_conversion(True)
    twin.load_state_dict(gpt.state_dict())
    train(model, optimizer, batches, STEPS - 2)
    assert b"sdcwatch" not in pickled
    return (
        bits_of(model, twin, pickle.loads(pickled)[0]),
        saved.getvalue(),
        sorted(vars(gpt.blocks[0])),
    )


def test_a_watched_model_pickles_copies_and_saves_as_before(compare, out):
    compare(copied)

    assert len(rows_of(out, "gradient", "head.weight")) == STEPS


def by_hand():
    """Two jobs of two ranks each, in one world, with no wrapper."""
    batches = start()
    group, _ = dist.new_subgroups(2)
    model = common.GPT()
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer)
    for _ in range(STEPS):
        loss_of(model, batches).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=group)
        optimizer.step()
    return bits_of(model)


def test_replicas_are_found_from_where_the_gradients_are_reduced(compare, out):
    compare(by_hand, ranks=4)

    assert {row["group"] for row in dump(out, "replica", rank=3)} == {"2 ranks from 2 to 3"}
