import importlib.util

import claims
import common
import pytest
from claims import sites
from faults import gemm_nan, nan_in_new_memory, optimizer_bit, weight_at_rest
from jobs import assert_clean, blamed, dump, example, slow, without_watch

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")
IMPORTS = ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer")

SCRIPT = "train_deepspeed.py"
NAMES = {name for name, _ in common.GPT().named_parameters()}


def assert_unscaled(out, rank=0):
    """The loss scale of fp16 is 65,536."""
    norms = [row["l2_norm"] for row in dump(out, "gradient", rank=rank) if "site" in row]
    assert norms and all(norm < 100 for norm in norms)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (1, "--dtype fp32"),
        (2, "--dtype fp16 --own-backward"),
        (3, "--dtype bf16"),
        pytest.param(2, "--dtype fp16", marks=slow),
        pytest.param(3, "--dtype fp16 --own-backward", marks=slow),
    ],
)
def test_watching_changes_no_bit_and_a_healthy_run_is_clean(launch, out, stage, options):
    verdict = claims.changes_no_bit_and_is_clean(
        launch, out, SCRIPT, ["--stage", stage, *options.split()]
    )

    assert sites(out, "gradient") == NAMES
    assert "blocks.1" in sites(out, "activation")
    assert sites(out, "replica") == (set() if stage == 3 else NAMES)
    assert verdict["last_clean_step"] == claims.STEPS - 1
    assert_unscaled(out)


def test_each_stage_of_an_unchanged_pipeline_is_watched(launch, out):
    arguments = ["--pipeline-parallel", 2, "--dtype", "fp16", "--steps", 6]

    launch(4, example, SCRIPT, arguments, (without_watch,), env={"SDCWATCH_OUT": out})

    assert assert_clean(out, 6)["last_clean_step"] == 5
    for rank, weight in ((0, "1.up.weight"), (3, "4.weight")):
        assert weight in sites(out, "gradient", rank) & sites(out, "replica", rank)
        assert_unscaled(out, rank)


@slow
@pytest.mark.parametrize(("stage", "dtype"), [(0, "fp32"), (0, "fp16"), (0, "bf16"), (1, "bf16")])
def test_watching_changes_no_bit_of_a_pipeline(launch, out, stage, dtype):
    arguments = ["--pipeline-parallel", 2, "--stage", stage, "--dtype", dtype]

    claims.changes_no_bit_and_is_clean(launch, out, SCRIPT, arguments)

    assert_unscaled(out)


@slow
def test_a_fault_in_a_stages_replica_is_named(launch, out):
    arguments = ["--pipeline-parallel", 2, "--steps", 8]
    fault = (weight_at_rest, 2, 3, (128, 32))

    launch(6, example, SCRIPT, arguments, fault, env={"SDCWATCH_OUT": out})

    assert blamed(out) == [("proof", "gpu", 2, 3, "1.up.weight")]


@pytest.mark.parametrize(
    ("stage", "fault", "expected"),
    [
        (0, (optimizer_bit, 128 * 32), ("proof", "gpu", "blocks.0.up.weight")),
        (1, (weight_at_rest, (128, 32)), ("proof", "gpu", "blocks.0.up.weight")),
        (2, (weight_at_rest, (128, 32)), ("proof", "gpu", "blocks.0.up.weight")),
        (3, (gemm_nan, (256, 32)), ("suspicion", "gpu", "head.weight")),
    ],
)
def test_a_fault_is_named_with_its_rank_step_and_site(launch, out, stage, fault, expected):
    claims.names_the_fault(launch, out, SCRIPT, ["--stage", stage], fault, expected)


def test_the_garbage_that_zero_3_pads_with_is_no_finding(launch, out):
    arguments = ["--stage", 3, "--steps", claims.STEPS]

    launch(3, example, SCRIPT, arguments, (nan_in_new_memory,), env={"SDCWATCH_OUT": out})

    assert any(row.get("nan_count") for row in dump(out, "input"))
    assert_clean(out, claims.STEPS)
    assert not (out / "captures").exists()
