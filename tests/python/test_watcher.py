import gc
import multiprocessing
import os
import time
import weakref
from pathlib import Path

import common
import pytest
import torch
import torch.distributed as dist
from claims import sites
from faults import optimizer_bit
from jobs import analyze, assert_clean, blamed, dump
from loops import CPU, adam, ddp_job, loss_of, start, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import sdcwatch
from sdcwatch._runtime.session import Session


def lone_job():
    model = common.GPT()
    return model, adam(model), common.Batches(common.TEXT, 0, CPU)


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"activation": False}, {}, "unknown setting activation; did you mean activations?"),
        ({"zzz": 1}, {}, "unknown setting zzz; there are out, budget, "),
        ({}, {"SDCWATCH_OUTT": "x"}, "unknown variable SDCWATCH_OUTT; did you mean SDCWATCH_OUT?"),
        ({}, {"SDCWATCH_DISABLED": "1"}, "did you mean SDCWATCH_DISABLE?"),
        ({"first_step": -1}, {}, "first_step must be a whole number from 0 up, but is -1"),
        ({"out": 5}, {}, "out must be a path, but is 5"),
        ({"out": ""}, {}, "out must name the evidence folder"),
        ({"ring_records": 1000}, {}, "power of two"),
        ({"job_id": "j" * 256}, {}, "job_id may have 255 bytes"),
        ({"verify": 2}, {}, "verify must be a share from 0 to 1, but is 2"),
        ({}, {"SDCWATCH_VERIFY": "1%"}, "SDCWATCH_VERIFY must be a share from 0 to 1, but is '1%'"),
        ({"on_fault": "halt"}, {}, 'on_fault must be "log", "stop" or a function'),
        ({"activations": [3]}, {}, "activations must be 1, 0 or patterns"),
        ({}, {"SDCWATCH_REPLICAS": "maybe"}, "SDCWATCH_REPLICAS must be 1 or 0, but is 'maybe'"),
        ({}, {"SDCWATCH_STATE_BYTES_PER_STEP": "1,000"}, "must be a whole number from 1 up"),
        ({}, {"SDCWATCH_MAX_LOG_BYTES": "1G"}, "SDCWATCH_MAX_LOG_BYTES must be a whole number"),
    ],
)
def test_a_bad_setting_is_an_error_that_names_it(monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    with pytest.raises(sdcwatch.ConfigError) as error:
        sdcwatch.watch(nn.Linear(1, 1), **options)

    assert message in str(error.value)
    assert vars(nn.Module)["_compiled_call_impl"] is None


def test_arguments_in_the_wrong_order_are_refused():
    with pytest.raises(TypeError, match="takes a module or a list of them, but got a str"):
        sdcwatch.watch("evidence")
    with pytest.raises(TypeError, match="takes an optimizer or a list of them, but got a Linear"):
        sdcwatch.watch(nn.Linear(1, 1), nn.Linear(1, 1))


def with_options(options, steps=3):
    model, optimizer, batches = ddp_job()
    with sdcwatch.watch(model, optimizer, **options):
        train(model, optimizer, batches, steps)
    train(model, optimizer, batches, 1)


def test_variables_override_arguments_and_may_have_blanks_around_them(launch, out):
    options = {"out": "ignored", "activations": False, "first_step": 100, "job_id": "my job"}
    env = {
        "SDCWATCH_OUT": f"{out}\r",
        "SDCWATCH_ACTIVATIONS": " *.up, norm\r",
        "SDCWATCH_REPLICAS": "Off",
    }
    env |= {"SDCWATCH_SERVICE_HOST": "10.0.0.1", "SDCWATCH_FLEET_PORT_80_TCP": "set by Kubernetes"}

    launch(2, with_options, options, env=env)

    assert sites(out, "activation") == {"blocks.0.up", "blocks.1.up", "norm"}
    assert sites(out, "replica") == set()
    assert [row["step"] for row in dump(out, "step")] == [100, 101, 102]
    assert assert_clean(out, 3)["job_id"] == "my job"


def test_a_check_that_was_asked_for_and_did_not_run_is_a_gap(launch, out):
    launch(2, with_options, {"out": out, "activations": "no.such.*"})

    [gap] = analyze(out)["gaps"]
    assert gap["kind"] == "unwatched" and "no module matches" in gap["detail"]


def test_a_folder_that_cannot_be_written_costs_one_warning_a_rank(launch, tmp_path):
    (tmp_path / "file").touch()

    launch(2, with_options, {"out": tmp_path / "file/evidence"})

    assert launch.output.count("sdcwatch: warning") == 2


def in_turns():
    optimizer_bit(2, 9, 128 * 32)
    with_options({"state_bytes_per_step": 150_000, "log_bytes_per_step": 1 << 20}, steps=20)


def test_large_state_takes_turns_and_the_last_clean_step_allows_for_that(launch, out):
    launch(4, in_turns, env={"SDCWATCH_OUT": out})

    [(grade, component, rank, step, site)] = blamed(out)
    assert (grade, component, rank, site) == ("proof", "gpu", 2, "blocks.0.up.weight")
    assert 9 <= step < 13 and 9 - 4 <= analyze(out)["last_clean_step"] < 9
    steps = [row["step"] for row in dump(out, "replica") if row.get("site") == "head.weight"]
    assert steps == list(range(steps[0], 20, 4))


def closed_and_reopened(out):
    model, optimizer, batches = lone_job()
    patched = (nn.Module, torch.amp.GradScaler, torch.cuda.CUDAGraph, dist.ProcessGroup)
    before = [dict(vars(kind)) for kind in patched]
    for name in ("first", "second"):
        watcher = sdcwatch.watch(model, optimizer, out=out / name)
        with pytest.raises(sdcwatch.ConfigError, match="has an open watcher"):
            sdcwatch.watch(model, optimizer)
        train(model, optimizer, batches, 2)
        watcher.close()
        watcher.close()
        watcher.step()
        assert [dict(vars(kind)) for kind in patched] == before


def test_closing_puts_everything_back_and_another_watcher_may_follow(launch, out):
    launch(1, closed_and_reopened, out)

    for name, steps in [("first", [0, 1]), ("second", [2, 3])]:
        assert [
            r["step"] for r in dump(out / name, "gradient") if r.get("site") == "head.weight"
        ] == steps


def deleted(sharded):
    batches = start()
    model = fully_shard(common.GPT()) if sharded else common.GPT()
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 2)
    remains = [weakref.ref(thing) for thing in (model, optimizer, model.head.weight)]
    del model, optimizer
    gc.collect()
    return [reference() is None for reference in remains]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_deleted_model_is_freed(launch, out, sharded):
    assert launch(2, deleted, sharded, env={"SDCWATCH_OUT": out}) == [[True] * 3] * 2


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        return op(*args, **(kwargs or {}))


class Strided(nn.Linear):
    def forward(self, x):
        return super().forward(x)[..., ::2]


def ops_of_a_step():
    batches = start()
    gpt = common.GPT()
    gpt.head = Strided(32, 512)
    model = nn.parallel.DistributedDataParallel(gpt)
    optimizer = adam(model)
    watcher = sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 3)
    with Recorder() as recorder:
        loss = loss_of(model, batches)
        watcher.record_loss(loss)
        loss.backward()
        optimizer.step()
    return recorder.ops


def test_a_watched_step_runs_no_op_of_its_own_and_so_no_item(launch, out):
    env = {"SDCWATCH_OUT": out, "SDCWATCH_LOG_BYTES_PER_STEP": 1 << 20}
    unwatched = launch(2, ops_of_a_step, env={"SDCWATCH_DISABLE": 1})

    assert launch(2, ops_of_a_step, env=env) == unwatched
    assert len([row for row in dump(out, "activation") if row.get("site") == "head"]) == 4


def hooked_later():
    model, optimizer, batches = lone_job()
    model.norm.requires_grad_(False)
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 1)
    model.norm.requires_grad_(True)
    seen = []
    model.head.weight.register_hook(seen.append)
    train(model, optimizer, batches, 2)
    return len(seen)


def test_gradients_are_followed_through_unfreezing_and_the_jobs_own_hooks(launch, out):
    assert launch(1, hooked_later, env={"SDCWATCH_OUT": out}) == [2]

    for site, steps in [("head.weight", [0, 1, 2]), ("norm.weight", [1, 2])]:
        assert [row["step"] for row in dump(out, "gradient") if row.get("site") == site] == steps


def odd_names():
    model = nn.ModuleDict({"é" * 200 + tail: nn.Linear(4, 4) for tail in "ab"})
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer)
    sum(layer(torch.ones(2, 4)).sum() for layer in model.values()).backward()
    optimizer.step()


def test_long_names_are_shortened_and_stay_apart(launch, out):
    launch(1, odd_names, env={"SDCWATCH_OUT": out})

    tails = {name.rsplit("é", 1)[1] for name in sites(out, "gradient")}
    assert tails == {"a.weight", "a.bias", "b.weight", "b.bias"}
    assert not any("\ufffd" in name for name in sites(out, "gradient"))


def in_child(model, optimizer, batches):
    train(model, optimizer, batches, 2)


def forking():
    model, optimizer, batches = lone_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 2)
    child = multiprocessing.get_context("fork").Process(
        target=in_child, args=(model, optimizer, batches)
    )
    child.start()
    child.join()
    train(model, optimizer, batches, 1)
    return child.exitcode


def test_a_forked_child_is_left_alone(launch, out):
    assert launch(1, forking, env={"SDCWATCH_OUT": out}) == [0]

    assert [row["step"] for row in dump(out, "step")] == [0, 1, 2]
    assert dump(out, "loss") == [] and "warning" not in launch.output


def with_a_broken_hook():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    sdcwatch._model.watched_model.states_of = lambda optimizers: 1 / 0
    train(model, optimizer, batches, 5)


def test_a_hook_that_fails_costs_one_warning_and_a_gap(launch, out):
    launch(2, with_a_broken_hook, env={"SDCWATCH_OUT": out})

    verdict = analyze(out)
    assert launch.output.count("sdcwatch: warning") == 2 and verdict["steps"] == 5
    assert ["ZeroDivisionError" in gap["detail"] for gap in verdict["gaps"]] == [True]


def graphed_step():
    """Without a GPU, only the graph is a stand-in: its replay runs the step past every hook."""

    class Graph:
        capture_begin = capture_end = reset = raw_cuda_graph = raw_cuda_graph_exec = lambda _: None

        def replay(self):
            for parameter in model.parameters():
                parameter.data += 1e-3

    torch.cuda.CUDAGraph = Graph
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, log_bytes_per_step=1 << 20)
    train(model, optimizer, batches, 2)
    whole, layer = Graph(), Graph()
    layer.capture_begin()
    layer.capture_end()
    whole.capture_begin()
    optimizer.step()
    whole.capture_end()
    for _ in range(6):
        layer.replay()
        whole.replay()
    return sdcwatch.scan(model.module.head.weight).digest


def test_a_step_that_a_graph_replays_ends_after_each_replay(launch, out):
    digests = launch(2, graphed_step, env={"SDCWATCH_OUT": out})

    rows = [row for row in dump(out, "replica") if row.get("site") == "head.weight"]
    assert [row["step"] for row in rows] == list(range(8)) and int(
        rows[-1]["digest"], 16
    ) == digests[0]
    assert_clean(out, 8)


def per_layer_graph_rules():
    model, optimizer, batches = lone_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 1)
    block = model.blocks[0]
    torch.autograd.grad(block.forward(torch.ones(1, 2, 32)).sum(), list(block.parameters()))
    train(model, optimizer, batches, 1)
    return [
        len(hooks)
        for hooks in (block._forward_hooks, block._forward_pre_hooks, block._backward_hooks)
    ]


def test_a_layer_has_none_of_the_hooks_that_make_graphed_callables_refuses(launch, out):
    assert launch(1, per_layer_graph_rules, env={"SDCWATCH_OUT": out}) == [[0, 0, 0]]

    assert [r["step"] for r in dump(out, "gradient") if r.get("site") == "blocks.0.up.weight"] == [
        0,
        1,
    ]


def outgrow_the_log(out):
    """Trains until the cap has removed the first steps, and no faster than the judge reads."""
    model, optimizer, batches = lone_job()
    with sdcwatch.watch(model, optimizer, max_log_bytes=1 << 20):
        judge, steps = Session.current.judge, 0
        while not steps or dump(out, "step")[0]["step"] < 40:
            train(model, optimizer, batches, 20)
            steps += 20
            time.sleep(0.6)
    return steps, os.path.exists(f"/proc/{judge.process.pid}")


def test_a_job_that_outgrows_its_log_is_judged_without_being_asked(launch, out):
    [(steps, has_left_a_process)] = launch(1, outgrow_the_log, out, env={"SDCWATCH_OUT": out})

    assert_clean(out, steps)
    assert "warning" not in launch.output and not has_left_a_process


def trials_in_turn(out):
    """Returns the GiB of address space after each."""
    gc.disable()
    mapped = []
    for trial in range(4):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        optimizer = adam(model)
        with sdcwatch.watch(model, optimizer, out=out / str(trial)):
            for _ in range(4):
                model(torch.ones(4, 8)).sum().backward()
                optimizer.step()
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        mapped.append(pages * os.sysconf("SC_PAGESIZE") / 2**30)
    return mapped


def test_a_closed_watcher_keeps_no_memory_for_verifying(launch, out):
    [mapped] = launch(1, trials_in_turn, out)

    assert mapped[-1] - mapped[0] < 0.5
