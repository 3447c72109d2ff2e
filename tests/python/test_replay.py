"""A replay is the job's own work, and its verdict is honest."""

import dataclasses
import json
import shutil
import struct
import subprocess

import captures
import cards
import factories
import pytest
import torch
from cards import as_json
from jobs import ROOT, analyze, dump, example, run, slow
from loops import adam, ddp_job, start, train
from safetensors.torch import save_file
from torch.distributed import fsdp

import sdcwatch
from sdcwatch._capture.tensor_file import OPERANDS, TensorFile
from sdcwatch._replay.kernels import Code
from sdcwatch._replay.operation import OperationReplay

SAMPLES = ROOT / "tests/data/v1"
GPT = ("--factory", "factories:gpt")
ON_CARDS = ("--device", "card1", "--reference", "card0")


def with_dropout_and_accumulation(out):
    torch.manual_seed(3)
    model = factories.Regressor()
    optimizer = adam(model)
    watcher = sdcwatch.watch(model, optimizer, out=out)
    for step in range(4):
        optimizer.zero_grad()
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                predicted = model({"x": torch.randn(16, 8).t()}, scale=0.5)
            ((predicted.float() - torch.randn(8, 1)).square().mean() / 3).backward()
        if step == 3:
            watcher.capture()
        optimizer.step()
    return {name: sdcwatch.scan(p.grad).digest for name, p in model.named_parameters()}


def traced(capture, folder, *more, **options):
    cards.sdcwatch("replay", capture, "--trace", folder, "--runs", 2, *more, **options)
    return [captures.read(path)[0] for path in sorted(folder.glob("rank?????.safetensors"))]


def test_dropout_and_accumulation_replay_bit_for_bit(launch, out, tmp_path):
    [gradients] = launch(1, with_dropout_and_accumulation, out)

    factory = f"{cards.HERE}/factories.py:Regressor"
    [trace] = traced(captures.the_capture(out), tmp_path / "trace", "--factory", factory)

    assert captures.gradients_in(tmp_path / "trace") == gradients
    assert trace["matches_job"] is True and trace["notes"] == [] and trace["kept"] is None
    seen = {tuple(entry[:4]) for entry in trace["entries"]}
    assert {("aten::addmm", "head", "forward", 2), ("aten::mm", "head", "backward", 0)} <= seen


@pytest.mark.parametrize(
    ("script", "arguments", "factory", "members"),
    [
        ("train_fsdp.py", ["--version", 1, "--flat"], "gpt", 1),
        ("train_tensor_parallel.py", ["--data-parallel", 2], "tensor_parallel_gpt", 2),
        pytest.param("train_fsdp.py", ["--version", 1], "gpt", 1, marks=slow),
        pytest.param("train_fsdp.py", ["--replicas", 2], "gpt", 1, marks=slow),
        pytest.param("train_deepspeed.py", ["--stage", 2, "--dtype", "bf16"], "gpt", 1, marks=slow),
        pytest.param("train_deepspeed.py", ["--stage", 3], "gpt", 1, marks=slow),
    ],
)
def test_a_sharded_job_replays_to_its_own_outputs(
    launch, out, tmp_path, script, arguments, factory, members
):
    env = {"SDCWATCH_OUT": out, "SDCWATCH_CAPTURE_STEP": 3, "SDCWATCH_CAPTURE_RANK": 3}
    launch(4, example, script, [*arguments, "--steps", 5], env=env)

    capture = captures.the_capture(out)
    traces = traced(capture, tmp_path / "trace", "--factory", f"factories:{factory}")

    assert [(t["matches_job"], t["notes"], t["kept"]) for t in traces] == [
        (True, [], None)
    ] * members


def under_fsdp(model):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    fsdp.fully_shard(model.second, mp_policy=policy)
    fsdp.fully_shard(model, mp_policy=dataclasses.replace(policy, output_dtype=torch.float32))
    return model, [torch.randn(4, 8)]


def under_accelerate(model):
    from accelerate import Accelerator

    return Accelerator(mixed_precision="bf16", cpu=True).prepare(model), [torch.randn(4, 8)]


def with_packed_sequences(model):
    packed = torch.nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(3, 8)])
    return model, [packed, torch.randn(6, 2, 8), factories.Options(0.5)]


def called_as(out, name, prepare):
    start()
    model, arguments = prepare(getattr(factories, name)())
    optimizer = adam(model)
    watcher = sdcwatch.watch(model, optimizer, out=out)
    for step in range(3):
        if step == 2:
            watcher.capture()
        model(*arguments).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "prepare"),
    [("Shifted", under_fsdp), ("Shifted", under_accelerate), ("Reader", with_packed_sequences)],
)
def test_a_call_replays_with_its_casts_and_classes(launch, out, tmp_path, name, prepare):
    launch(1, called_as, out, name, prepare)

    [trace] = traced(
        captures.the_capture(out), tmp_path / "trace", "--factory", f"factories:{name}"
    )

    assert (trace["matches_job"], trace["notes"], trace["kept"]) == (True, [], None)


def healthy(out):
    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer, out=out)
    train(model, optimizer, batches, 12)
    watcher.capture()
    train(model, optimizer, batches, 1)


@pytest.fixture(scope="module")
def capture(launch, tmp_path_factory):
    out = tmp_path_factory.mktemp("healthy")
    launch(1, healthy, out)
    return captures.the_capture(out)


def test_a_fault_that_does_not_come_back_is_bounded(capture):
    [result] = as_json("replay", capture.parents[1], *GPT, *ON_CARDS, "--runs", 7)["results"]

    assert (result["verdict"], result["device"], result["matches_job"]) == (
        "not_reproduced",
        None,
        True,
    )
    assert (1 - result["rate_ruled_out"]) ** 7 == pytest.approx(0.01)


def test_an_unsteady_operation_is_named_and_blames_nobody(capture):
    factory = ("--factory", "factories:unsteady_gpt")

    [result] = as_json("replay", capture, *factory, *ON_CARDS, status=2)["results"]

    assert (result["verdict"], result["device"]) == ("not_comparable", None)
    assert "tests::jitter in blocks.1, forward is not deterministic" in result["detail"]


def test_other_code_on_another_node_blames_nobody(capture):
    places = ("--device", "n1/card4", "--reference", "n0/card0", "--launcher", cards.LAUNCHER)

    [result] = as_json(
        "replay", capture, "--factory", "factories:gpt_of_this_node", *places, status=2
    )["results"]

    assert "same code on the same data, at aten::native_layer_norm in norm" in result["detail"]


def test_traces_that_were_made_apart_compare(capture, tmp_path):
    env = cards.bad(1, "last_bit", rate=0.3)
    golden, suspect, again = (tmp_path / name for name in ("golden", "suspect", "again"))
    traced(capture, golden, *GPT, "--device", "card0", env=env)
    more = ("--trace", suspect, "--like", golden, "--runs", 20)
    cards.sdcwatch("replay", capture, *GPT, "--device", "card1", *more, env=env)
    traced(capture, again, *GPT, "--device", "card0", "--like", suspect, env=env)

    [result] = as_json("compare", suspect, again, status=1)["results"]

    assert (result["verdict"], result["device"]["gpu_uuid"]) == ("hardware", "card1")
    assert 0 < result["failures"] < result["runs"] == 20
    assert [result["operation"][key] for key in ("name", "module", "phase")] == [
        "aten::addmm",
        "blocks.0.down",
        "forward",
    ]
    wrong, right = (captures.read(f / "rank00000.safetensors")[1]["kept"] for f in (suspect, again))
    assert result["difference"] == {
        "elements": 128,
        "of": 4096,
        "first_element": 5,
        "bits": "0x1",
        "largest": (wrong.double() - right.double()).abs().max().item(),
        "non_finite": 0,
        "period": cards.PERIOD,
    }
    assert "--like" in cards.sdcwatch("compare", suspect, golden, status=1).stdout
    assert "is the suspect itself" in cards.sdcwatch("compare", golden, again, status=2).stdout
    assert "is no sdcwatch-trace" in cards.sdcwatch("compare", golden, capture, status=2).stderr


def test_kept_operations_are_an_acceptance_test(capture, tmp_path):
    env, suite = cards.bad(1, "last_bit"), tmp_path / "suite"
    cards.sdcwatch("replay", capture, *GPT, *ON_CARDS, "--keep", suite, status=1, env=env)
    shutil.copy(*(SAMPLES / "verified/captures").iterdir(), suite)

    faulty = as_json("replay", suite, *ON_CARDS, status=1, env=env)
    repaired = cards.sdcwatch("replay", suite, *ON_CARDS)

    assert [r["verdict"] for r in faulty["results"]] == ["not_reproduced", "hardware"]
    assert faulty["results"][1]["operation"]["module"] == "blocks.0.down"
    assert repaired.stdout.endswith("the device has passed 2 of 2 captures\n")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    operation = shutil.copy(*SAMPLES.glob("replayed/captures/*operation*"), folder)
    env = cards.bad(1, "last_bit")
    cards.sdcwatch("export", operation, "-o", folder / "bundle", *ON_CARDS, env=env)
    return folder / "bundle"


def test_a_bundle_holds_the_failing_tile_alone(bundle):
    a, b, c, observed, expected = (
        torch.frombuffer(bytearray((bundle / f"{name}.bin").read_bytes()), dtype=torch.float32)
        for name in ("a", "b", "c", "observed", "expected")
    )
    report = json.loads((bundle / "report.json").read_text())

    product = a.view(8, -1).double() @ b.view(8, -1).t().double() + c.view(8, 8)
    assert torch.allclose(product.float(), expected.view(8, 8), atol=1e-5)
    assert (observed != expected).nonzero().flatten().tolist() == [5, 37]
    assert (report["failure_rate"], report["platform"]["torch"]) == (1, torch.__version__)


def test_a_bundle_runs_with_cublas_alone(bundle):
    cudasim = ROOT.parent / "shared/cudasim/run"
    if not cudasim.exists() or not shutil.which("nvcc"):
        pytest.skip("needs nvcc and cudasim")
    build = ["nvcc", "-arch=compute_90", "-cudart=shared", "-o", "reproduce", "reproduce.cu"]
    subprocess.run([*build, "-lcublas"], cwd=bundle, check=True)
    options = {"cwd": bundle, "env": {"CUDA_VISIBLE_DEVICES": "0,1"}}

    healthy = run(cudasim, "./reproduce", 1, 0, 20, **options)
    fault = ("--fault", "op=gemm,device=1,bit=3,rate=0.01")
    faulty = run(cudasim, *fault, "./reproduce", 1, 0, 20, status=1, **options)

    assert "\n0 of 20 runs differ" in healthy.stdout
    assert "of 20 runs differ" in faulty.stdout


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def nest(path):
    header = b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    path.write_bytes(struct.pack("<Q", len(header)) + header)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: cut(path, -1), "is cut short: it has"),
        (lambda path: cut(path, 100), "is cut short, inside its header"),
        (lambda path: cut(path, 0), "is not a safetensors file"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "has been added to"),
        (lambda path: replace(path, b'step\\":12', b'step\\":13'), "its checksum is wrong"),
        (lambda path: replace(path, b'"checksum"', b'"checksun"'), "its checksum is wrong"),
        (flip_last_byte, "has a wrong digest"),
        (lambda path: replace(path, b'"version":"1"', b'"version":"2"'), "use a newer release"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "is no sdcwatch-capture file"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "is not a safetensors file"),
        (nest, "nested over 64 deep"),
    ],
)
def test_a_damaged_or_foreign_capture_is_refused(capture, tmp_path, damage, message):
    copy = shutil.copytree(capture, tmp_path / "copy")
    damage(copy / "rank00000.safetensors")

    result = cards.sdcwatch("replay", copy, *GPT, status=2)

    assert message in result.stderr and "rank00000.safetensors" in result.stderr
    assert result.stdout == "" and [path.name for path in copy.iterdir()] == [
        "rank00000.safetensors"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a function that builds the model"),
        (["--factory", "factories"], "--factory must be MODULE:FUNCTION"),
        (
            ["--factory", "factories:wider_gpt"],
            "embedding.weight has sizes [256, 64], not [256, 32]",
        ),
        ([*GPT, "--device", "GPU-1234"], "has no GPU GPU-1234"),
        ([*GPT, "--device", "elsewhere/cpu"], "node elsewhere is not this host"),
        ([*GPT, "--device", "a;b/cpu", "--launcher", cards.LAUNCHER], "is not a host name"),
        ([*GPT, "--device", "n0/cpu", "--launcher", "no-such-launcher"], "cannot run no-such"),
        (
            [*GPT, "--device", "n0/cpu", "--launcher", "sh -c 'sleep 9'", "--timeout", 0.2],
            "took over",
        ),
    ],
)
def test_what_cannot_be_replayed_says_why(capture, arguments, message):
    assert message in cards.sdcwatch("replay", capture, *arguments, status=2).stderr


def with_faults_in_other_operations(out):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out, verify=1)
    for site in ("normalization", "activation", "attention", "optimizer"):
        train(model, optimizer, batches, 2)
        with sdcwatch.faults.inject(site, max_strikes=1):
            train(model, optimizer, batches, 1)


@slow
def test_the_operands_that_a_verifier_keeps_need_no_factory(launch, out, tmp_path):
    launch(1, with_faults_in_other_operations, out)

    kept = sorted(out.glob("captures/*.safetensors"))
    names = [traced(path, tmp_path / path.stem)[0]["entries"][0][0] for path in kept]

    assert sorted(names) == [
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::addcdiv_",
        "aten::gelu",
        "aten::native_layer_norm",
    ]


def in_tf32(out):
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    model = torch.nn.Linear(64, 64)
    sdcwatch.watch(model, optimizer := adam(model), out=out, verify=1)
    for step in range(4):
        if step == 2:
            sdcwatch.faults.inject("gemm", effect="scale", max_strikes=1)
        model(torch.randn(8, 64)).sum().backward()
        optimizer.step()


def test_kept_operands_are_replayed_in_the_jobs_precision(launch, out):
    launch(1, in_tf32, out)
    [kept] = out.glob("captures/*.safetensors")

    assert launch(1, precision_of_replay, kept) == ["tf32"]


def precision_of_replay(path):
    OperationReplay(TensorFile(path, OPERANDS), torch.device("cpu"), None, Code())
    return torch.backends.mkldnn.matmul.fp32_precision


def test_the_samples_of_format_1_still_read(tmp_path):
    sample = shutil.copytree(SAMPLES / "replayed", tmp_path / "sample")
    [step] = sample.glob("captures/*/")

    [trace] = traced(step, tmp_path / "trace", "--factory", "factories:small_gpt")
    [result] = as_json("compare", sample / "suspect", sample / "golden", status=1)["results"]

    assert trace["step"] == 12 and trace["shows_symptom"] is False
    assert (result["operation"]["module"], result["difference"]["period"]) == ("blocks.0.down", 32)
    saves = [(row["step"], row["saver"], row["state"]) for row in dump(sample, "checkpoint")]
    assert saves == [(10, "file", "begun"), (10, "file", "finished")]
    findings = analyze(sample)["findings"]
    assert [(f["check"], f["rank"], f["first_step"]) for f in findings] == [("replay", 1, 12)]
