import claims
import common
import pytest
from claims import sites
from faults import gemm_nan, optimizer_bit, received_bit
from jobs import slow

IMPORTS = ("torch.distributed.fsdp", "torch.distributed.tensor.parallel", "sdcwatch")

NAMES = {name for name, _ in common.GPT().named_parameters()}
NORMS = {name for name in NAMES if "norm" in name or not name.startswith("blocks")}
ROW_BIASES = {name for name in NAMES if name.endswith(("project.bias", "down.bias"))}
FLAT = {"_flat_param", "blocks.0._flat_param", "blocks.1._flat_param"}
LAYERS = {"embedding", "position", "blocks.0", "blocks.1", "norm", "head"}

LAYOUTS = {
    "ddp": ("train_ddp.py", []),
    "fsdp1": ("train_fsdp.py", ["--version", 1]),
    "fsdp1-hybrid": ("train_fsdp.py", ["--version", 1, "--replicas", 2, "--flat"]),
    "fsdp2": ("train_fsdp.py", []),
    "hsdp": ("train_fsdp.py", ["--replicas", 2]),
    "tp": ("train_tensor_parallel.py", []),
    "fsdp2-tp": ("train_tensor_parallel.py", ["--data-parallel", 2]),
}
REPLICATED = {
    "ddp": NAMES,
    "fsdp1": set(),
    "fsdp1-hybrid": FLAT,
    "fsdp2": set(),
    "hsdp": NAMES,
    "tp": NORMS | ROW_BIASES,
    "fsdp2-tp": ROW_BIASES,
}


@pytest.mark.parametrize(
    "layout", [pytest.param(k, marks=[slow] * (k == "fsdp2-tp")) for k in LAYOUTS]
)
def test_watching_changes_no_bit_and_a_healthy_run_is_clean(launch, out, layout):
    verdict = claims.changes_no_bit_and_is_clean(launch, out, *LAYOUTS[layout])

    assert sites(out, "gradient") == NAMES
    assert sites(out, "activation") == LAYERS
    expected = {
        name + state for name in REPLICATED[layout] for state in ("", ":exp_avg", ":exp_avg_sq")
    }
    assert sites(out, "replica") == expected
    assert verdict["last_clean_step"] == claims.STEPS - 1


UP = 128 * 32
GPU_PROOF, PATH_PROOF, GPU_SUSPICION = ("proof", "gpu"), ("proof", "path"), ("suspicion", "gpu")
FAULTS = [
    ("ddp", (optimizer_bit, UP), (*GPU_PROOF, "blocks.0.up.weight")),
    ("ddp", (gemm_nan, (32, 128)), (*GPU_SUSPICION, "blocks.1.down.weight")),
    ("ddp", (received_bit, "allreduce_"), (*PATH_PROOF, "all_reduce #0 on default_pg")),
    ("fsdp1", (gemm_nan, (32, 128)), (*GPU_SUSPICION, "blocks.1.down.weight")),
    ("fsdp1-hybrid", (gemm_nan, (32, 128)), (*GPU_SUSPICION, "blocks.1.down.weight")),
    ("fsdp2", (gemm_nan, (32, 128)), (*GPU_SUSPICION, "blocks.1.down.weight")),
    ("fsdp2", (received_bit, "_allgather_base_"), (*PATH_PROOF, "all_gather #0 on default_pg")),
    ("hsdp", (gemm_nan, (32, 128)), (*GPU_SUSPICION, "blocks.1.down.weight")),
    ("tp", (optimizer_bit, 256 * 32), ("proof", "unplaced", "embedding.weight")),
    ("fsdp2-tp", (gemm_nan, (256, 32)), (*GPU_SUSPICION, "head.weight")),
]


@pytest.mark.parametrize(
    ("layout", "fault", "expected"), FAULTS, ids=[f"{f[0]}-{f[1][0].__name__}" for f in FAULTS]
)
def test_a_fault_is_named_with_its_rank_step_and_site(launch, out, layout, fault, expected):
    claims.names_the_fault(launch, out, *LAYOUTS[layout], fault, expected)


def test_a_wrong_update_is_proven_among_the_replicas_of_an_hsdp_shard(launch, out):
    claims.names_the_fault(
        launch,
        out,
        "train_fsdp.py",
        ["--replicas", 4],
        (optimizer_bit, UP),
        (*GPU_PROOF, "blocks.0.up.weight"),
    )
