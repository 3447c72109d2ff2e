"""When a job captures a step, and what the capture then holds."""

import os
import stat
import time

import captures
import cards
import common
import pytest
import torch
import torch.distributed as dist
from jobs import PROGRAM, run
from loops import adam, ddp_job, loss_of, train
from torch.distributed.fsdp import fully_shard

import sdcwatch

IMPORTS = ("torch.distributed.fsdp",)


def weights_of(model):
    return {f"model0.{name}": p.detach().clone() for name, p in model.named_parameters()}


def with_bad_card(out, steps, options):
    cards.seat(from_step=12)
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out, **{"verify": 0} | options)
    train(model, optimizer, batches, 12)
    weights, state = weights_of(model.module), batches.random.get_state()
    tokens, _ = batches.next()
    batches.random.set_state(state)
    train(model, optimizer, batches, steps - 12)
    return weights, tokens


@pytest.mark.parametrize("effect", ["nan", "spike"])
def test_only_the_origin_writes_the_weights_that_its_step_began_with(launch, out, effect):
    weights, tokens = launch(4, with_bad_card, out, 20, {}, env=cards.bad(2, effect))[2]

    assert captures.listed(out) == [(12, 2, effect)]
    [path] = captures.files_in(out)
    manifest, tensors = captures.read(path)
    assert all(torch.equal(tensors[name], weight) for name, weight in weights.items())
    assert [(c["step"], c["has_own_weights"]) for c in manifest["calls"]] == [
        (10, False),
        (11, False),
        (12, True),
    ]
    assert torch.equal(tensors["call2.input0"], tokens)
    assert int(manifest["calls"][2]["inputs"][0]["digest"], 16) == sdcwatch.scan(tokens).digest
    assert manifest["symptom"]["site"] == "blocks.0"
    assert manifest["platform"]["torch"] == torch.__version__
    assert manifest["calls"][2]["settings"]["threads"] == 1
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("options", "why"),
    [({"captures": "digests"}, "digests only"), ({"job_capture_bytes": 200_000}, "job_capture")],
)
def test_a_capture_without_tensors_says_why_and_how_to_get_them(launch, out, options, why):
    options = options | {"verify": 1 if "captures" in options else 0}
    weights, _ = launch(2, with_bad_card, out, 14, options, env=cards.bad(1, "spike"))[1]

    manifest, tensors = captures.read(captures.files_in(out)[0])
    assert tensors == {} and not list(out.glob("captures/*.safetensors"))
    digest = manifest["models"][0]["weights"]["head.weight"]["digest"]
    assert int(digest, 16) == sdcwatch.scan(weights["model0.head.weight"]).digest
    refusal = cards.sdcwatch("replay", captures.files_in(out)[0].parent, status=2).stderr
    assert why in refusal and "SDCWATCH_CAPTURE_STEP=12 SDCWATCH_CAPTURE_RANK=1" in refusal


def test_captures_can_be_turned_off(launch, out):
    launch(2, with_bad_card, out, 14, {"captures": False, "verify": 1}, env=cards.bad(1, "nan"))

    assert not (out / "captures").exists()


def with_spikes_everywhere(out):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out, verify=0)
    for step in range(150):
        (loss_of(model, batches, 1) * (1e6 if step % 10 == 9 and step > 10 else 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def test_spikes_on_all_ranks_are_limited_for_the_whole_job(launch, out):
    launch(6, with_spikes_everywhere, out)

    assert [step for step, _, _ in captures.listed(out)] == [19] * 4 + [119] * 4


def until_captured(out, asks):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out, verify=0 if asks else 1)
    train(model, optimizer, batches, 3)
    if dist.get_rank() == 1 and not asks:
        sdcwatch.faults.inject("gemm", max_strikes=1)
    while asks and run(PROGRAM, "control", out, "--capture", 1, status=None).returncode != 0:
        time.sleep(0.1)
    done = torch.zeros(1)
    while not done:
        train(model, optimizer, batches, 1)
        dist.all_reduce(done.fill_(len(captures.files_in(out))))


@pytest.mark.parametrize(("asks", "occasion"), [(True, "request"), (False, "finding")])
def test_an_operator_or_a_proof_has_a_step_captured(launch, out, asks, occasion):
    launch(2, until_captured, out, asks)

    assert {each[1:] for each in captures.listed(out)} == {(1, occasion)}
    assert "from 0 to 1" in run(PROGRAM, "control", out, "--capture", 2, status=2).stderr


def in_a_closure_or_raising(out, raises):
    torch.manual_seed(0)
    model = common.GPT()
    optimizer, batches = adam(model), common.Batches(common.TEXT, 0, torch.device("cpu"))
    watcher = sdcwatch.watch(model, optimizer, out=out)
    for step in range(3):
        weights = weights_of(model)

        def closure(step=step):
            optimizer.zero_grad()
            (loss_of(model, batches) * (torch.nan if step == 2 else 1)).backward()

        if raises and step == 2:
            closure()
        else:
            optimizer.step(closure)
    watcher.close()
    return weights


@pytest.mark.parametrize("raises", [False, True], ids=["closure", "job ends before the update"])
def test_the_weights_are_the_steps_own_in_other_loops(launch, out, raises):
    [weights] = launch(1, in_a_closure_or_raising, out, raises)

    manifest, tensors = captures.read(*captures.files_in(out))
    assert (manifest["step"], manifest["weights_step"], manifest["missing"]) == (2, 2, None)
    assert all(torch.equal(tensors[name], weight) for name, weight in weights.items())


def sharded_with_bad_card(out, checkpoint):
    cards.seat(from_step=12)
    common.join_job()
    model = common.GPT()
    for part in (*model.blocks, model):
        fully_shard(part)
    optimizer = adam(model)
    batches = common.Batches(common.TEXT, dist.get_rank(), torch.device("cpu"))
    sdcwatch.watch(model, optimizer, out=out, verify=0)
    train(model, optimizer, batches, 10)
    import torch.distributed.checkpoint as dcp

    dcp.save(model.state_dict(), checkpoint_id=checkpoint)
    train(model, optimizer, batches, 5)


def test_sharded_weights_that_are_gone_leave_a_checkpoint_and_the_way_forward(
    launch, out, tmp_path
):
    env = cards.bad(1, "nan")
    launch(2, sharded_with_bad_card, out, tmp_path / "saved", env=env)

    refusal = cards.sdcwatch("diagnose", out, "--factory", "factories:gpt", status=2).stderr
    assert f"from {tmp_path}/saved, which resumes with step 10" in refusal
    advice = dict(word.split("=") for word in refusal.split() if word.startswith("SDCWATCH_"))

    launch(2, sharded_with_bad_card, tmp_path / "again", tmp_path / "saved2", env=env | advice)

    old, _ = captures.read(*captures.files_in(out))
    new, tensors = captures.read(*captures.files_in(tmp_path / "again"))
    assert (new["step"], new["weights_step"], new["rank"], new["missing"]) == (12, 12, 1, None)
    assert new["calls"][-1]["inputs"][0]["digest"] == old["calls"][-1]["inputs"][0]["digest"]
    assert tensors["model0.blocks.1.up.weight"].shape == (128, 32)


def test_a_spike_in_a_sharded_model_is_kept_with_the_next_steps_weights(launch, out, tmp_path):
    launch(2, sharded_with_bad_card, out, tmp_path / "saved", env=cards.bad(1, "spike"))

    manifest, tensors = captures.read(*captures.files_in(out))
    assert (manifest["step"], manifest["weights_step"], manifest["rank"]) == (12, 13, 1)
    assert len([key for key in tensors if key.startswith("model0")]) == len(
        weights_of(common.GPT())
    )


class Odd(torch.nn.Linear):
    def forward(self, x, extra=None):
        return super().forward(x)


def with_arguments(out, options, extra):
    model = Odd(1024, 1)
    optimizer = adam(model)
    watcher = sdcwatch.watch(model, optimizer, out=out, **options)
    for step in range(5):
        model(torch.full((1, 1024), float(step)), extra).sum().backward()
        if step == 4:
            watcher.capture()
        optimizer.step()


def test_the_context_keeps_digests_of_what_does_not_fit(launch, out):
    launch(1, with_arguments, out, {"context_steps": 4, "context_bytes": 9000}, None)

    manifest, tensors = captures.read(*captures.files_in(out))
    assert [(c["step"], c["missing"] is None) for c in manifest["calls"]] == [
        (1, False),
        (2, False),
        (3, True),
        (4, True),
    ]
    for call in manifest["calls"]:
        given = torch.full((1, 1024), float(call["step"]))
        assert int(call["inputs"][0]["digest"], 16) == sdcwatch.scan(given).digest
    assert "call0.input0" not in tensors


def test_digests_keep_no_argument_either(launch, out):
    launch(1, with_arguments, out, {"captures": "digests"}, ["a patient's name"])

    [file] = captures.files_in(out)
    assert b"patient" not in file.read_bytes()


def test_an_argument_that_only_code_could_rebuild_is_named(launch, out):
    launch(1, with_arguments, out, {}, range(3))

    assert "an argument is a range" in cards.sdcwatch("replay", out / "captures", status=2).stderr


def test_a_folder_that_cannot_be_written_costs_a_warning(launch, out):
    out.mkdir()
    (out / "captures").touch()

    launch(1, with_arguments, out, {}, None)

    assert "warning: rank 0 cannot capture step 4" in launch.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"captures": "some"}, "captures must be 1, 0 or digests"),
        ({"context_steps": 0}, "context_steps must be a whole number from 1 up"),
        ({"capture_step": -1}, "capture_step must be a whole number from 0 up"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(sdcwatch.ConfigError, match=message):
        sdcwatch.watch(torch.nn.Linear(1, 1), **options)


class LossAndLogits(torch.nn.Linear):
    def forward(self, inputs):
        logits = super().forward(inputs)
        return logits.square().mean(), logits


def beside_a_loss(out):
    model = LossAndLogits(8, 4096)
    watcher = sdcwatch.watch(model, optimizer := adam(model), out=out, verify=0)
    watcher.capture()
    (2 * model(torch.ones(4, 8))[0]).backward()
    optimizer.step()


def test_of_a_loss_and_its_logits_only_the_loss_keeps_its_gradient(launch, out):
    launch(1, beside_a_loss, out)

    manifest, tensors = captures.read(captures.files_in(out)[0])
    assert len(manifest["calls"][0]["gradients"]) == 1
    assert tensors["call0.gradient0"].item() == 2
