"""Recomputing, and the comparison of checkpointing's two passes, on real processes."""

import collections
import json
import re

import common
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import ROOT, analyze, assert_clean, complaints_in, dump
from loops import adam, bits_of, ddp_job, loss_of, start, train
from safetensors import safe_open
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import sdcwatch
from sdcwatch import faults

FAULTY = 1


def proofs(out):
    findings = analyze(out)["findings"]
    assert {finding["rank"] for finding in findings} <= {FAULTY}
    return [finding for finding in findings if finding["grade"] == "proof"]


def with_fault(out, site, fault, steps, options, optimizer_options=None):
    batches = start()
    model = DistributedDataParallel(common.GPT())
    optimizer = adam(model, **optimizer_options or {})
    sdcwatch.watch(model, optimizer, out=out, **options)
    train(model, optimizer, batches, 3)
    if dist.get_rank() == FAULTY:
        faults.inject(site, **fault)
    train(model, optimizer, batches, steps)


@pytest.mark.parametrize(
    "fault",
    [
        {"rate": 0.1},
        {"spread": "periodic", "period": 1, "trigger": "mantissa", "fixed": True},
    ],
    ids=["sticky", "repeatable"],
)
def test_a_last_bit_is_proven_at_the_default_budget(launch, out, fault):
    launch(3, with_fault, out, "gemm", fault, 200, {})

    [proof] = proofs(out)
    assert (proof["check"], proof["component"]) == ("recompute", "gpu")
    assert (analyze(out)["last_clean_step"] or 0) < 3


@pytest.mark.parametrize(
    ("site", "optimizer", "named"),
    [
        ("forward_gemm", {}, r"aten::addmm #0 in blocks\.0"),
        ("backward_gemm", {}, r"aten::mm #3 in head \(MmBackward0\)"),
        ("attention", {}, r"aten::_scaled_dot_product_flash_attention_for_cpu #0 in blocks\.0"),
        ("normalization", {}, r"aten::native_layer_norm #0 in blocks\.0"),
        ("activation", {}, r"aten::gelu #0 in blocks\.0"),
        ("optimizer", {}, r"aten::addcdiv_ #\d+"),
    ],
)
def test_one_transient_is_proven_at_its_operation(launch, out, site, optimizer, named):
    options = {"verify": 1, "replicas": False}
    launch(2, with_fault, out, site, {"max_strikes": 1}, 6, options, optimizer)

    [proof] = proofs(out)
    assert (proof["first_step"], proof["events"]) == (3, 1)
    assert re.fullmatch(named, proof["site"]), proof["site"]
    assert "the job's result was wrong" in proof["detail"]


def test_a_fused_optimizer_is_checked_on_one_of_its_tensors(launch, out):
    options = {"verify": 1, "replicas": False}
    launch(3, with_fault, out, "optimizer", {"rate": 0.3}, 20, options, {"fused": True})

    assert "_fused_adamw_" in proofs(out)[0]["site"]


def one_wrong_product(out):
    layer = torch.nn.Linear(40, 24)
    x = torch.randn(16, 40)
    with sdcwatch.watch(layer, out=out, verify=1, activations=False) as watcher:
        for _ in range(20):
            layer(x).sum().backward()
            watcher.step()
        with faults.inject("gemm", max_strikes=1):
            layer(x)
        watcher.step()
    return x, layer.weight.detach(), layer.bias.detach()


def test_the_operands_of_a_proof_open_as_safetensors(launch, out):
    [(x, weight, bias)] = launch(1, one_wrong_product, out)

    [path] = (out / "captures").iterdir()
    with safe_open(path, "pt") as file:
        fields = file.metadata()
        assert (fields["format"], fields["version"]) == ("sdcwatch-operands", "1")
        assert (fields["operation"], fields["step"]) == ("aten::addmm", "20")
        kept = [
            file.get_tensor(str(a["operand"])).as_strided(a["sizes"], a["strides"])
            for a in json.loads(fields["arguments"])[:3]
        ]
    assert all(map(torch.equal, kept, [bias, x, weight.T]))


def test_the_sample_of_kept_operands_still_reads_whole():
    [path] = (ROOT / "tests/data/v1/verified/captures").iterdir()

    with safe_open(path, "pt") as file:
        fields = file.metadata()
        assert (fields["version"], fields["rank"], fields["operation"]) == ("1", "2", "aten::mm")
        assert [a["sizes"] for a in json.loads(fields["arguments"])] == [[6, 4], [4, 6]]
        assert torch.equal(file.get_tensor("1"), torch.arange(24.0) / 24 + 2)  # The job's input.


def mixed_training(out, verify, dtype):
    batches = start()
    model = DistributedDataParallel(common.GPT())
    optimizer = adam(model, foreach=True)
    if verify is not None:
        sdcwatch.watch(model, optimizer, out=out, verify=verify)
    for step in range(8):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            tokens, targets = batches.next(2 + step % 3)
            loss = common.cross_entropy(F.dropout(model(tokens), 0.1), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return bits_of(model), torch.get_rng_state().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_no_budget_changes_a_bit_or_a_generator(launch, tmp_path, dtype):
    unwatched = launch(2, mixed_training, None, None, dtype)

    for verify in (0, 0.2, 1):
        assert launch(2, mixed_training, tmp_path / str(verify), verify, dtype) == unwatched
        coverage = assert_clean(tmp_path / str(verify), 8)["coverage"]
        assert ("recompute" in coverage) == (verify != 0)
    # A check of a `foreach` op takes one of its tensors.
    assert coverage["recompute"]["reachable"] > 0.999 and coverage["recompute"]["checked"] > 0.6


def awkward_calls(out):
    torch.manual_seed(0)
    a, b, c = torch.randn(40, 33), torch.randn(33, 17), torch.randn(40, 17)
    square, three = torch.randn(33, 33), torch.randn(3, 40, 33)
    calls = [
        lambda: torch.mm(a, b, out=torch.empty(0)),
        lambda: torch.mm(a, b, out=torch.empty(17, 40).T),
        lambda: torch.addmm(d := c.clone(), a, b, beta=0.3, alpha=-2, out=d),
        lambda: c.clone().addmm_(a, b),
        lambda: torch.addmm(torch.full((17,), torch.nan), a, b, beta=0),
        lambda: torch.addmm(torch.tensor(2.0), a[::2], b),
        lambda: torch.addmm(c[:, :1], a[:1].expand(40, 33), b),
        lambda: torch.baddbmm(c, three, b.expand(3, 33, 17), alpha=0.1),
        lambda: square @ square.T,
        lambda: square.unfold(0, 4, 1)[:, 0] @ square[:4],
        lambda: a[:0] @ b,
        lambda: a[:, :0] @ b[:0],
        lambda: a.long() @ b.long(),
        lambda: a.double() @ b.double(),
        lambda: a.cfloat() @ b.cfloat(),
        lambda: a.to_sparse() @ b,
        lambda: torch.vmap(torch.mm, (0, None))(three, b),
        lambda: torch.tensor((a.to("meta") @ b.to("meta")).shape),
        lambda: F.gelu(three[::2, ::3, ::5]),
        lambda: F.scaled_dot_product_attention(*[three[None]] * 3, dropout_p=0.5),
        lambda: c.clone().addcdiv_(c, torch.tensor(3.0)),
        lambda: (d := c.clone()).addcdiv_(d, d),
    ]
    watcher = sdcwatch.watch(torch.nn.Identity(), out=out, verify=1) if out else None
    results = []
    for _ in range(6):
        results += [call().numpy().tobytes() for call in calls]
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ a
        if watcher:
            watcher.step()
    return results


def test_awkward_calls_give_what_they_would_have(launch, out):
    assert launch(1, awkward_calls, out) == launch(1, awkward_calls, None)

    verdict = analyze(out)
    assert verdict["findings"] == []
    assert {gap["kind"] for gap in verdict["gaps"]} <= {"unwatched"}
    assert 0.5 < verdict["coverage"]["recompute"]["checked"] < 1


class Checkpointed(torch.nn.Module):
    def __init__(self, block, options):
        super().__init__()
        self.block, self.options = block, options

    def forward(self, x):
        return checkpoint(self.block, x, **self.options)


def with_checkpointing(out, style, faulty):
    batches = start()
    gpt = common.GPT()
    options = {"use_reentrant": style == "reentrant", "preserve_rng_state": style != "forgetful"}
    if style == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts(every_other_product())
    for block in gpt.blocks:
        block.up = torch.nn.Sequential(block.up, torch.nn.Dropout(0.1))
        if style == "inner":
            block.up = Checkpointed(block.up, options)
        else:
            block.__class__ = type("Block", (common.Block,), {"__call__": checkpointed(options)})
    model = DistributedDataParallel(gpt, static_graph=style == "reentrant")
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer, out=out, verify=0)
    for step in range(44):
        if faulty and step == 40 and dist.get_rank() == FAULTY:
            faults.inject(
                "forward_gemm", effect="sign_bit", shape=(128, 128), max_strikes=1, seed=1
            )
        sum(loss_of(model, batches) for _ in range(1 if style == "reentrant" else 2)).backward()
        optimizer.step()
        optimizer.zero_grad()


def every_other_product():
    counts = collections.Counter()

    def is_kept(context, op, *_args, **_kwargs):
        counts[context.is_recompute] += op is torch.ops.aten.addmm.default
        return op is torch.ops.aten.addmm.default and counts[context.is_recompute] % 2 == 0

    return is_kept


def checkpointed(options):
    """As Hugging Face's layers are."""
    return lambda self, x: checkpoint(lambda x: torch.nn.Module.__call__(self, x), x, **options)


@pytest.mark.parametrize("style", ["plain", "reentrant"])
def test_checkpointing_proves_a_fault_with_no_budget(launch, out, style):
    launch(2, with_checkpointing, out, style, True)

    [proof] = proofs(out)
    assert (proof["check"], proof["first_step"], proof["site"]) == ("checkpointing", 40, "blocks.0")
    assert dump(out, "effort") == []


def test_two_passes_that_differ_charge_no_gpu_while_collectives_go_unscanned(launch, out):
    launch(2, with_checkpointing, out, "plain", True, env={"SDCWATCH_SCAN_BYTES_PER_STEP": 1})

    [proof] = analyze(out)["findings"]
    assert (proof["grade"], proof["component"], proof["rank"]) == ("proof", "unplaced", FAULTY)


@pytest.mark.parametrize("style", ["plain", "reentrant", "inner", "selective", "forgetful"])
def test_checkpointing_blames_no_healthy_rank(launch, out, style):
    launch(2, with_checkpointing, out, style, False)

    coverage = assert_clean(out, 44)["coverage"]["checkpointing"]
    assert coverage["checked"] == (0 if style == "forgetful" else 1)
    rulings = {row["ruling"] for row in dump(out, "trial")}
    assert rulings == {"unconfirmed" if style == "forgetful" else "agreed"}


class Changing(torch.nn.Linear):
    """From `first` on, its two passes differ."""

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh() * (1 + self.calls * (self.calls > 2 * self.first))


def with_changing_layers(out, firsts):
    start()
    model = torch.nn.ModuleList([layer := Changing(8, 8)])
    layer.calls, layer.first = 0, firsts[dist.get_rank()]
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer, out=out, replicas=False, on_fault="stop")
    for _ in range(80):
        checkpoint(
            layer, torch.randn(4, 8, requires_grad=True), use_reentrant=True
        ).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("firsts", [(70, 70, 99, 99, 99), (99, 0), (99, 70)], ids=str)
def test_a_layer_that_software_makes_differ_blames_no_card(launch, out, firsts):
    launch(len(firsts), with_changing_layers, out, firsts)

    found = [f["component"] for f in analyze(out)["findings"] if f["check"] == "checkpointing"]
    assert found == (["software"] if 70 in firsts else [])
    assert complaints_in(launch.output) == []


def with_odd_weights(out, shared):
    model = torch.nn.Linear(8, 8)
    if shared:
        model.share_memory()
        faults.inject("optimizer")  # As another process's update would.
    optimizer = torch.optim.AdamW([*model.parameters()] * (1 if shared else 2), fused=True)
    sdcwatch.watch(model, optimizer, out=out, verify=1)
    for _ in range(30):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("shared", [False, True])
def test_weights_that_are_listed_twice_or_in_shared_memory_are_left_alone(launch, out, shared):
    launch(1, with_odd_weights, out, shared)

    unverified = {kernel["name"] for kernel in assert_clean(out, 30)["kernels"]["unverified"]}
    # Only the update is shared, and not the count of steps.
    assert unverified == {"aten::_fused_adamw_"} | (
        set() if shared else {"aten::_foreach_add_.Scalar"}
    )


def compiled(out):
    model, optimizer, batches = ddp_job()
    model.module.blocks[0].compile(backend="aot_eager")
    sdcwatch.watch(model, optimizer, out=out, verify=1)
    train(model, optimizer, batches, 3)
    if dist.get_rank() == FAULTY:
        faults.inject("gemm", max_strikes=1)
    train(model, optimizer, batches, 1)


def test_the_gemms_of_compiled_code_are_reached(launch, out):
    launch(2, compiled, out)

    assert [proof["first_step"] for proof in proofs(out)] == [3]
