import importlib.util

import claims
import pytest
from claims import sites
from faults import gemm_nan, message_bit, optimizer_bit, weight_at_rest
from jobs import dump

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="no Megatron-Core")
IMPORTS = ("megatron_on_cpu", "megatron.core.models.gpt.gpt_layer_specs", "megatron.core.optimizer")

SCRIPT = "train_megatron.py"
FC1 = "decoder.layers.0.mlp.linear_fc1.weight"
SHARDED = ["--distributed-optimizer"]
LAYOUTS = {
    "dp": ["--dtype", "bf16"],
    "tp": ["--tensor-parallel", 2],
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
