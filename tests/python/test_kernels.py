"""Kernels other than GEMMs: any op of aten's, compiled ones, and those of other libraries."""

import collections
import random
import sys
import time
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import PROGRAM, analyze, assert_clean, blamed, dump, run
from loops import bits_of, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sdcwatch
from sdcwatch import faults

FAULTY = 1
SITES = {
    "aten::convolution": "aten::convolution #0 in 1.0",
    "aten::convolution_backward": "aten::convolution_backward #0 in 1.1 (ConvolutionBackward0)",
    "aten::native_batch_norm": "aten::native_batch_norm #0 in 1.0",
    "aten::embedding": "aten::embedding #0",
    "aten::bernoulli_": "aten::bernoulli_.float #0 in 1.0",
    "aten::index_add": "aten::index_add #0 in 1.0",
    "aten::cat": "aten::cat #0",  # It is DDP's, of the buffers.
    "aten::mean": "aten::mean #0",
    "aten::_foreach_mul_": "aten::_foreach_mul_.Scalar #0",
}


def replayed(kept, *options):
    result = run(PROGRAM, "replay", kept, "--runs", 2, *options, status=None)
    return result.stdout + result.stderr


class Stage(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.2))

    def forward(self, x):
        x = super().forward(x)
        return torch.cat(x.chunk(2)[::-1]).index_add(0, torch.tensor([0, 0, 1, 2]), x)


def mixed_job():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(9, 8), nn.Sequential(Stage(), Stage()))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=True)
    torch.manual_seed(dist.get_rank())

    def train(steps):
        for _ in range(steps):
            model(torch.randint(9, (4, 4, 8))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizer, train


def with_each_site(folder):
    start()
    for site in SITES:
        model, optimizer, train = mixed_job()
        out = folder / site.replace(":", "")
        options = {"verify": 1, "replicas": False, "activations": "1.?"}
        with sdcwatch.watch(model, optimizer, out=out, **options):
            train(2)
            strikes = len(list(model.parameters())) if "foreach" in site else 1
            with faults.inject(site, max_strikes=strikes * (dist.get_rank() == FAULTY)):
                train(1)


def test_one_last_bit_in_any_op_is_proven_and_its_operands_replay(launch, tmp_path):
    launch(3, with_each_site, tmp_path)

    for site, named in SITES.items():
        assert blamed(tmp_path / site.replace(":", "")) == [("proof", "gpu", FAULTY, 2, named)]
    for site in ("atenconvolution_backward", "atencat"):
        [kept] = (tmp_path / site / "captures").glob("*.safetensors")
        assert "its runs agree" in replayed(kept)


def with_budget(out, verify):
    start()
    model, optimizer, train = mixed_job()
    if out:
        sdcwatch.watch(model, optimizer, out=out, verify=verify)
    train(12)
    buffers = [buffer.tolist() for buffer in model.buffers()]
    return bits_of(model), buffers, torch.get_rng_state().tolist()


def test_running_statistics_and_the_generator_advance_once(launch, tmp_path):
    unwatched = launch(2, with_budget, None, None)

    for verify in (None, 1):
        assert launch(2, with_budget, out := tmp_path / str(verify), verify) == unwatched
        verdict = assert_clean(out, 12)
        assert verdict["coverage"]["recompute"]["reachable"] > 0.99
    assert "would have been seen, with 95% confidence" in run(PROGRAM, "analyze", out).stdout
    seconds = sum(r["elapsed_ns"] for r in dump(out, "overhead") if r["part"] == "other") / 1e9
    expected = verdict["coverage"]["recompute"]["checked"] * seconds / 3
    assert verdict["kernels"]["detectable_interval_s"] == pytest.approx(expected, rel=0.3)


def with_a_rare_kind(out):
    start()
    a = torch.randn(256, 256)
    with sdcwatch.watch(nn.Identity(), out=out) as watcher:
        for step in range(150):
            if step == 20 and dist.get_rank() == FAULTY:
                faults.inject("aten::cumsum", rate=0.3)
            for _ in range(8):
                torch.mm(a, a.T.contiguous())
            for _ in range(4):
                a[0].cumsum(0)
            watcher.step()


def test_a_kind_with_next_to_no_work_has_its_turn_and_more_once_it_is_suspected(launch, out):
    launch(3, with_a_rare_kind, out)

    grade, _, rank, _, site = blamed(out)[-1]
    assert (grade, rank, site.split()[0]) == ("proof", FAULTY, "aten::cumsum")
    tried = [
        sum(row["tried"] for row in dump(out, "kernel", rank=rank) if row["site"] == "aten::cumsum")
        for rank in range(3)
    ]
    assert tried[0] == tried[2] and tried[FAULTY] > 2 * tried[0]


def with_a_stuck_lane(out, site):
    start()
    with sdcwatch.watch(nn.Identity(), out=out, verify=1) as watcher:
        for step in range(24):
            if step == 12 and dist.get_rank() == FAULTY:
                faults.inject(site, spread="tile", fixed=True)
            F.gelu(F.layer_norm(torch.randn(2, 24, 64), [64], torch.randn(64))).softmax(-1)
            watcher.step()


@pytest.mark.parametrize("site", ["aten::_softmax", "aten::native_layer_norm", "aten::gelu"])
def test_a_fault_that_repeats_is_proven_by_moving_the_rows(launch, out, site):
    launch(2, with_a_stuck_lane, out, site)

    [finding] = analyze(out)["findings"]
    assert (finding["grade"], finding["rank"], finding["site"]) == ("proof", FAULTY, f"{site} #0")
    assert "rows moved" in finding["detail"]


def with_wide_rows(out):
    start()
    with sdcwatch.watch(nn.Identity(), out=out, verify=1, verify_bytes=1 << 20) as watcher:
        for step in range(40):
            if step == 20 and dist.get_rank() == FAULTY:
                faults.inject("aten::_log_softmax", effect="sign_bit", rate=0.5)
            torch.ones(2, 200, 1001, dtype=torch.bfloat16).float().log_softmax(-1)
            watcher.step()


def test_a_call_that_is_too_large_is_checked_on_some_of_its_rows(launch, out):
    launch(3, with_wide_rows, out)

    assert blamed(out)[-1][:3] == ("proof", "gpu", FAULTY)
    coverage = analyze(out)["coverage"]["recompute"]
    assert coverage["reachable"] > 0.99 and coverage["checked"] < 0.2
    assert "is skipped" not in launch.output


def with_large_weights(out):
    torch.manual_seed(0)
    model = nn.Conv2d(300, 200, 3, bias=False).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model.weight.grad = torch.randn_like(model.weight)
    if out:
        sdcwatch.watch(model, optimizer, out=out, verify=1, verify_bytes=4 << 20)
    for _ in range(12):
        model.weight.grad.mul_(-0.9)
        optimizer.step()
    return model.weight.tolist()


def test_a_large_update_is_checked_on_some_of_its_elements(launch, out):
    assert launch(1, with_large_weights, out) == launch(1, with_large_weights, None)

    assert {row["ruling"] for row in dump(out, "trial")} == {"agreed"}
    assert analyze(out)["kernels"]["unverified"] == []


def with_a_kernel_that_is_always_wrong(out):
    start()
    with sdcwatch.watch(nn.Identity(), out=out, verify=1e-9) as watcher:
        for step in range(5):
            if step == 2 and dist.get_rank() == FAULTY:
                faults.inject("aten::cumsum", effect="sign_bit")
            for x in torch.ones(8, 512):
                x.cumsum(0)
            watcher.step()


def test_reruns_that_all_differ_are_followed_up_at_once(launch, out):
    launch(3, with_a_kernel_that_is_always_wrong, out)

    assert [found[:3] for found in blamed(out)] == [("proof", "gpu", FAULTY)]


def attention_like(fault):
    """Its first result is summed in any order, its second is exact, and its third is padded."""

    @sdcwatch.verify(writes=())
    def backward(x):
        terms = x.numpy()[torch.randperm(len(x), generator=shuffler)]
        results = torch.from_numpy(terms.sum(0)), x * 2, torch.empty(4, 64)
        results[2][:2] = 1
        if fault["result"] is not None and random.random() < fault["rate"]:
            faults.corrupt(
                results[fault["result"]], effect=fault["effect"], seed=random.getrandbits(9)
            )
        return results

    shuffler = torch.Generator().manual_seed(dist.get_rank())
    return backward


def with_mixed_results(out, result, effect):
    start()
    random.seed(dist.get_rank())
    kernel = attention_like(fault := {"result": None, "rate": 0.15, "effect": effect})
    with sdcwatch.watch(nn.Identity(), out=out, verify=1) as watcher:
        for step in range(200):
            if step == 40 and dist.get_rank() == FAULTY:
                fault["result"] = result
            torch.full((4, 64), step)  # Its memory becomes the padding.
            kernel(torch.randn(50, 64))
            watcher.step()


@pytest.mark.parametrize(
    ("result", "effect", "grades"),
    [
        (None, "zero", []),
        (1, "sign_bit", ["proof"]),
        (1, "low_mantissa_bit", ["proof"]),
        (0, "scale", ["suspicion"]),
        (0, "low_mantissa_bit", []),
    ],
)
def test_each_result_has_its_own_rule(launch, out, result, effect, grades):
    launch(3, with_mixed_results, out, result, effect)

    assert [found[:3] for found in blamed(out)] == [(grade, "gpu", FAULTY) for grade in grades]
    [row] = [row for row in dump(out, "kernel") if row["step"] == 199 and "backward" in row["site"]]
    assert row["loose_ns"] / row["checked_ns"] == pytest.approx(1 / 55, rel=0.1)


def with_seldom_rounding(out, rates):
    start()
    random.seed(dist.get_rank())

    @sdcwatch.verify(writes=())
    def kernel(x):
        return x.nextafter(2 * x) if random.random() < rates[dist.get_rank()] else x.clone()

    with sdcwatch.watch(nn.Identity(), out=out, verify=1, on_fault="stop") as watcher:
        for _ in range(100):
            kernel(torch.randn(8))
            watcher.step()


@pytest.mark.parametrize("rates", [(0, 0.02, 0), (0.01, 0.2, 0.01)], ids=str)
def test_a_kernel_that_seldom_rounds_otherwise_blames_nobody(launch, out, rates):
    launch(3, with_seldom_rounding, out, rates)

    assert any(row.get("may_be_rounding") for row in dump(out, "trial", rank=1))
    assert analyze(out)["findings"] == []


def with_custom_op(out, is_opted_in):
    start()
    calls = collections.Counter()

    @torch.library.custom_op("test::mm", mutates_args=())
    def mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        calls["op"] += 1
        time.sleep(0.003)
        return torch.from_numpy(a.numpy() @ b.numpy())

    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            result = torch.empty_like(x)
            time.sleep(0.003)
            result.numpy()[:] = x.numpy()
            return result

    if is_opted_in:
        assert sdcwatch.verify(mm) is mm
    with sdcwatch.watch(nn.Identity(), out=out, verify=1) as watcher:
        for step in range(12):
            if step == 8 and dist.get_rank() == FAULTY:
                faults.inject("test::mm", effect="sign_bit", max_strikes=1)
            x = mm(torch.randn(8, 8), torch.randn(8, 8))
            (x if is_opted_in else Raw.apply(x)).sum()
            watcher.step()
    return calls["op"]


def test_kernels_that_no_hook_sees_run_once_and_are_named_with_their_shares(launch, out):
    assert launch(3, with_custom_op, out, False) == [12, 12, 12]

    verdict = analyze(out)
    assert (verdict["verdict"], verdict["findings"]) == ("unknown", [])
    assert "of the device's work could be recomputed" in verdict["gaps"][-1]["detail"]
    listed = {each["name"]: each for each in verdict["kernels"]["unverified"]}
    assert (listed["test::mm"]["reason"], listed["Raw"]["reason"]) == ("foreign", "unseen")
    assert listed["test::mm"]["share"] + listed["Raw"]["share"] > 0.7
    assert "unverified: test::mm, " in run(PROGRAM, "analyze", out, status=None).stdout


def test_an_op_that_is_opted_in_is_proven(launch, out):
    launch(3, with_custom_op, out, True)

    assert blamed(out) == [("proof", "gpu", FAULTY, 8, "test::mm #0")]
    assert analyze(out)["coverage"]["recompute"]["reachable"] == 1
    [kept] = (out / "captures").glob("*.safetensors")
    (library := out.parent / "library.py").write_text(
        "import torch\n"
        "torch.library.define('test::mm', '(Tensor a, Tensor b) -> Tensor')\n"
        "torch.library.impl('test::mm', 'cpu', torch.mm)\n"
    )
    assert "its runs agree" in replayed(kept, "--import", library)


def with_functions(out):
    """Returns what the functions have left in the job's tensors."""
    torch.manual_seed(0)
    verify = sdcwatch.verify if out else lambda f=None, **_: f or (lambda f: f)

    @verify
    def undeclared(parts, scale):
        parts["total"].numpy()[:] += scale * parts["terms"][0].numpy()
        return parts["total"], parts["terms"][1] + torch.rand(3)

    @verify(writes=["into"])
    def declared(into, x):
        into.add_(x)

    @verify
    def fails(_x):
        raise KeyError("its own")

    total, terms, results = torch.zeros(6), torch.randn(9), []
    watcher = out and sdcwatch.watch(nn.Identity(), out=out, verify=1)
    for step in range(6):
        results += undeclared({"total": total, "terms": [terms[:6], terms[3::2]]}, step / 2)[
            1
        ].tolist()
        declared(total[:3], x=total[3:])
        declared(x=terms[:6], into=total)
        with pytest.raises(KeyError, match="its own"):
            fails(terms)
        if watcher:
            watcher.step()
    return total.tolist(), results


def test_a_function_gives_what_it_would_have(launch, out):
    assert launch(1, with_functions, out) == launch(1, with_functions, None)

    assert analyze(out)["findings"] == []
    checks = {
        row["site"].split(".")[-1]: row["tried"] - row["failed"] for row in dump(out, "kernel")
    }
    assert (checks["undeclared"], checks["declared"]) == (
        5,
        10,
    )  # The log opens as the first step ends.


def interrupted_in_a_check(out):
    calls = []

    @sdcwatch.verify
    def kernel(x):
        calls.append(x)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return x + 1

    sdcwatch.watch(model := nn.Linear(1, 1), out=out, verify=1)
    model(torch.ones(1))
    with pytest.raises(KeyboardInterrupt):
        kernel(torch.ones(2))


def test_an_interrupt_during_a_second_run_reaches_the_job(launch, out):
    launch(1, interrupted_in_a_check, out)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (3, {}, "takes an op or a function"),
        (nn.ReLU(), {}, "takes an op or a function"),
        (torch.ops._c10d_functional.all_reduce, {}, "communicates"),
        (torch.ops.aten.add, {"writes": [0]}, "takes no writes"),
        (lambda x: x, {"writes": ["y"]}, "no argument 'y'"),
        (lambda x: x, {"writes": [-1]}, "positions from 0 up"),
        (torch.add, {"writes": ["out"]}, "give 'out' by position"),
    ],
)
def test_a_bad_argument_is_an_error_that_names_it(kernel, options, message):
    with pytest.raises(sdcwatch.ConfigError, match=message):
        sdcwatch.verify(kernel, **options)


def with_known_libraries(out):
    """Stand-ins with the names and the arguments of the real ones, which need a GPU."""
    calls = collections.Counter()

    def rmsnorm_fwd(x, _weight, _eps, _out, quantizer, *_rest):
        calls["quantized" if quantizer else "plain"] += 1
        return [x * 2, None, x.sum(1)]

    def fp8_gemm_nt(a, b, d, c=None):
        calls["gemm"] += 1
        d += a[0] @ b[0].T

    library = torch.library.Library("flash_attn", "DEF")
    for module, function in [("transformer_engine_torch", rmsnorm_fwd), ("deep_gemm", fp8_gemm_nt)]:
        sys.modules[module] = types.ModuleType(module)
        setattr(sys.modules[module], function.__name__, function)
    x, d = torch.ones(4, 4), torch.zeros(4, 4)
    with sdcwatch.watch(nn.Identity(), out=out, verify=1) as watcher:
        watcher.step()
        for name in ("_flash_attn_forward", "all_to_all"):
            library.define(f"{name}(Tensor q) -> Tensor")
            library.impl(name, lambda q, name=name: calls.update([name]) or q + 1, "CPU")
        watcher.step()
        torch.ops.flash_attn._flash_attn_forward(x)
        torch.ops.flash_attn.all_to_all(x)
        for quantizer in (None, object()):
            sys.modules["transformer_engine_torch"].rmsnorm_fwd(x, x[0], 1e-5, None, quantizer, 0)
        sys.modules["deep_gemm"].fp8_gemm_nt((x, x[0]), (x, x[0]), d, c=d)
    return calls, d.unique().tolist()


def test_known_libraries_are_repeated_only_where_that_is_safe(launch, out):
    [(calls, sums)] = launch(1, with_known_libraries, out)

    twice, once = ["plain", "gemm", "_flash_attn_forward"], ["quantized", "all_to_all"]
    assert calls == dict.fromkeys(twice, 2) | dict.fromkeys(once, 1)
    assert sums == [4]


def compiled_job(folder):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1))
    model, x = torch.compile(net), torch.randn(8, 16)

    def train(steps, watcher=None):
        torch.manual_seed(1)
        net.zero_grad()
        for _ in range(steps):
            model(x).sum().backward()
            if watcher:
                watcher.step()
        return net[0].weight.grad.tolist()

    unwatched = train(20)
    with sdcwatch.watch(net, out=folder / "sound", verify=1) as watcher:
        assert train(20, watcher) == unwatched
    with sdcwatch.watch(net, out=folder / "faulty", verify=1) as watcher:
        train(20, watcher)
        with faults.inject("compiled", max_strikes=1):
            train(1, watcher)
    assert train(20) == unwatched


def test_inductors_kernels_change_no_bit_and_are_proven(launch, tmp_path):
    launch(1, compiled_job, tmp_path)

    assert assert_clean(tmp_path / "sound", 20)["coverage"]["recompute"]["reachable"] > 0.95
    [(grade, _, _, step, site)] = blamed(tmp_path / "faulty")
    assert (grade, step) == ("proof", 20) and site.startswith("inductor::cpp_fused")
    [kept] = (tmp_path / "faulty/captures").glob("*.safetensors")
    assert "add --run-source" in run(PROGRAM, "replay", kept, status=2).stderr
    assert "its runs agree" in replayed(kept, "--run-source")


def with_compiled_checkpointing(out):
    start()
    net = nn.Sequential(nn.Linear(16, 32, bias=False), nn.GELU())
    forward = torch.compile(lambda x: checkpoint(net, x, use_reentrant=False))
    with sdcwatch.watch(net, out=out, verify=1e-9, activations=False) as watcher:
        for step in range(50):
            strikes = int(step == 44 and dist.get_rank() == FAULTY)
            with faults.inject("forward_gemm", max_strikes=strikes):
                result = forward(torch.randn(8, 16))
            result.sum().backward()
            watcher.step()


def test_the_two_passes_of_compiled_checkpointing_are_compared(launch, out):
    launch(2, with_compiled_checkpointing, out)

    found = {
        (f["grade"], f["component"], f["rank"], f["first_step"])
        for f in analyze(out)["findings"]
        if f["check"] == "checkpointing"
    }
    assert found == {("proof", "gpu", FAULTY, 44)}
    assert analyze(out)["coverage"]["checkpointing"]["checked"] > 0.9


def with_the_same_norm(out, is_same):
    start()
    torch.manual_seed(0 if is_same else dist.get_rank())
    with sdcwatch.watch(nn.Identity(), out=out, verify=1) as watcher:
        for step in range(8):
            if step == 4 and dist.get_rank() == FAULTY:
                faults.inject("normalization", spread="periodic", period=1, trigger="mantissa")
            F.layer_norm(torch.randn(16, 64), [64])
            watcher.step()


@pytest.mark.parametrize("is_same", [True, False])
def test_ranks_with_the_same_input_prove_a_fault_that_follows_the_data(launch, out, is_same):
    launch(3, with_the_same_norm, out, is_same)

    assert blamed(out) == [("proof", "gpu", FAULTY, 4, "aten::native_layer_norm #0")] * is_same
