import importlib.util

import captures
import cards
import claims
import common
import megatron_jobs
import pytest
from claims import sites
from faults import gemm_nan, message_bit, nan_in_new_memory, optimizer_bit, weight_at_rest
from jobs import analyze, assert_clean, blamed, dump, example, slow, without_watch
from megatron_jobs import release

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="no Megatron-Core")
IMPORTS = ("megatron_on_cpu", "megatron.core.models.gpt.gpt_layer_specs", "megatron.core.optimizer")

SCRIPT = "train_megatron.py"
FC1 = "decoder.layers.0.mlp.linear_fc1.weight"
EXPERT = "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight"
HSDP = ["--fsdp", "optim_grads_params", "--replicas", 4]
SHARDED = ["--distributed-optimizer"]
LAYOUTS = {
    "dp": ["--dtype", "bf16"],
    "tp": ["--tensor-parallel", 2, "--sinks"],
    "pp": ["--pipeline-parallel", 2],
    "tp-pp": ["--tensor-parallel", 2, "--pipeline-parallel", 2],
    "distributed-optimizer": [*SHARDED, "--overlap", "--dtype", "fp16"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_watching_changes_no_bit_and_a_healthy_run_is_clean(launch, out, layout):
    verdict = claims.changes_no_bit_and_is_clean(launch, out, SCRIPT, LAYOUTS[layout])

    assert FC1 in sites(out, "gradient")
    assert "decoder.layers.0" in sites(out, "activation")
    assert {site for site in sites(out, "replica") if site.startswith(FC1)} == {
        "dp": {FC1, f"{FC1}:master", f"{FC1}:exp_avg", f"{FC1}:exp_avg_sq"},
        "tp-pp": set(),
        "distributed-optimizer": {FC1},
    }.get(layout, {FC1, f"{FC1}:exp_avg", f"{FC1}:exp_avg_sq"})
    assert verdict["last_clean_step"] == claims.STEPS - 1
    # The loss scale is 65,536.
    assert all(row["l2_norm"] < 100 for row in dump(out, "gradient") if "site" in row)


FAULTS = [
    (LAYOUTS["dp"], (optimizer_bit, 128 * 32), ("proof", "gpu", f"{FC1}:master")),
    (
        LAYOUTS["tp"],
        (optimizer_bit, 32 * 32),
        ("proof", "gpu", "embedding.position_embeddings.weight"),
    ),
    (LAYOUTS["pp"], (gemm_nan, (256, 32)), ("suspicion", "gpu", "output_layer.weight")),
    (LAYOUTS["pp"], (message_bit,), ("proof", "path", "recv #0 on PIPELINE_MODEL_PARALLEL_GROUP")),
    (SHARDED, (weight_at_rest, (128, 32)), ("proof", "gpu", FC1)),
]


@pytest.mark.parametrize(("arguments", "fault", "expected"), FAULTS)
def test_a_fault_is_named_with_its_rank_step_and_site(launch, out, arguments, fault, expected):
    claims.names_the_fault(launch, out, SCRIPT, arguments, fault, expected)


def test_experts_are_replicas_only_within_their_own_group(launch, out):
    arguments = ["--expert-parallel", 2, *SHARDED, "--dtype", "bf16", "--steps", 6]

    launch(4, example, SCRIPT, arguments, (without_watch,), env={"SDCWATCH_OUT": out})

    assert assert_clean(out, 6)["last_clean_step"] == 5
    assert EXPERT in sites(out, "gradient") & sites(out, "replica")


def test_a_model_that_is_called_by_parts_and_has_graphs_is_watched_whole(launch, out):
    fault = (weight_at_rest, 2, 6, (128, 32))

    launch(3, megatron_jobs.by_parts, fault, env={"SDCWATCH_OUT": out})

    assert blamed(out) == [("proof", "gpu", 2, 6, FC1)]
    assert analyze(out)["gaps"] == []
    assert "output_layer.weight" in sites(out, "gradient")
    assert not any(row.get("nan_count") for row in dump(out, "gradient"))


def test_megatron_fsdp_is_clean_whatever_it_pads_with(launch, out):
    arguments = ["--fsdp", "optim_grads_params", "--replicas", 2, "--dtype", "bf16", "--steps", 6]

    launch(4, example, SCRIPT, arguments, (nan_in_new_memory,), env={"SDCWATCH_OUT": out})

    assert assert_clean(out, 6)["last_clean_step"] == 5
    padded = {row["operation"] for row in dump(out, "input", rank=1) if row.get("nan_count")}
    assert padded >= {"reduce_scatter", "all_reduce"}
    assert FC1 in sites(out, "gradient")
    assert FC1 in sites(out, "replica", 0) | sites(out, "replica", 1)  # Either may hold its shard.


@slow
@pytest.mark.parametrize(
    "options",
    [
        "--expert-parallel 2 --pipeline-parallel 2",
        "--distributed-optimizer --replicas 2 --dtype bf16",
        "--fsdp no_shard",
        "--fsdp optim",
        "--fsdp optim_grads --dtype bf16",
        "--fsdp optim_grads_params --replicas 2",
        "--fsdp optim_grads_params --expert-parallel 2",
    ],
)
def test_watching_changes_no_bit_in_further_layouts(launch, out, options):
    if "no_shard" in options and release() == (0, 16):
        pytest.skip("this release fails by itself")

    verdict = claims.changes_no_bit_and_is_clean(launch, out, SCRIPT, options.split())

    assert verdict["last_clean_step"] == claims.STEPS - 1
    assert "decoder.layers.0.self_attention.linear_qkv.weight" in sites(out, "gradient")


@slow
@pytest.mark.skipif(release() < (0, 21), reason="needs Megatron-Core 0.21, or Transformer Engine")
def test_sinks_are_no_replicas_under_megatron_fsdp(launch, out):
    arguments = ["--fsdp", "no_shard", "--tensor-parallel", 2, "--sinks", "--steps", 6]
    prepare = (megatron_jobs.without_sharing_random_state,)

    launch(4, example, SCRIPT, arguments, prepare, env={"SDCWATCH_OUT": out})

    assert assert_clean(out, 6)["last_clean_step"] == 5
    assert FC1 in sites(out, "gradient") & sites(out, "replica")


@slow
def test_a_wrong_update_of_a_replicated_shard_is_named(launch, out):
    fault, expected = (optimizer_bit, 128 * 32), ("proof", "gpu", FC1)
    claims.names_the_fault(launch, out, SCRIPT, HSDP, fault, expected)


@slow
def test_a_fault_in_an_experts_replica_is_named(launch, out):
    arguments = ["--expert-parallel", 2, "--steps", 8]
    fault = (optimizer_bit, 2, 7, 128 * 32)  # It counts the dense and the experts' optimizer.
    env = {"SDCWATCH_OUT": out, "SDCWATCH_LOG_BYTES_PER_STEP": 1 << 20}

    launch(6, example, SCRIPT, arguments, fault, env=env)

    assert blamed(out) == [("proof", "gpu", 2, 3, EXPERT)]


@slow
def test_weights_stay_replicas_under_the_layer_wise_optimizer(launch, out):
    if release() < (0, 21) or launch(1, megatron_jobs.has_muon) != [True]:
        pytest.skip("needs Megatron-Core 0.21, with an emerging-optimizers that it can import")
    fault = (weight_at_rest, 2, 6, (128, 32))

    launch(3, megatron_jobs.with_muon, fault, env={"SDCWATCH_OUT": out})

    # The fault counts the steps of both torch optimizers.
    assert blamed(out) == [("proof", "gpu", 2, 3, FC1)]
    assert analyze(out)["gaps"] == []


@slow
@pytest.mark.parametrize(
    "package", ["megatron.core.distributed.fsdp.src.megatron_fsdp", "megatron_fsdp"]
)
def test_megatron_fsdp_by_itself_is_clean_and_replays(launch, out, tmp_path, package):
    if not importlib.util.find_spec(package.partition(".")[0]):
        pytest.skip(f"no {package}")
    env = {"SDCWATCH_OUT": out, "SDCWATCH_CAPTURE_STEP": 3, "SDCWATCH_CAPTURE_RANK": 1}

    launch(2, megatron_jobs.with_plain_fsdp, package, env=env)

    assert assert_clean(out, megatron_jobs.STEPS)["last_clean_step"] == megatron_jobs.STEPS - 1
    assert sites(out, "gradient") == {name for name, _ in common.GPT().named_parameters()}
    replay = ("replay", captures.the_capture(out), "--factory", "factories:gpt")
    cards.sdcwatch(*replay, "--trace", tmp_path / "trace", "--runs", 2)
    [trace] = (captures.read(path)[0] for path in tmp_path.glob("trace/rank?????.safetensors"))
    assert trace["matches_job"] is True and trace["notes"] == []
