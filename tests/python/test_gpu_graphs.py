"""Verifying inside CUDA graphs. The faults strike only while a graph is replayed."""

import captures
import gpus
import pytest
from jobs import analyze, blamed, dump, slow

gpu_graphs = pytest.importorskip("gpu_graphs", reason="no Triton")

STEPS = 19
FAULTY_FROM = 16
GEMM = "op=gemm,bit=3,count=1"


@pytest.mark.parametrize("kind", ["step", "passes", "layers", "trees", "watched late"])
def test_a_graph_is_verified_and_changes_no_bit(launch_on_gpus, tmp_path, kind):
    triton = "op=mul.f32,kernel=shrink,bit=24,count=1"
    faults = {"gemm": [GEMM], "triton": [triton]} if gpus.simulated() else {}
    runs = [(None, ()), ({"out": tmp_path / "sound", "verify": 1}, ())]
    runs += [({"out": tmp_path / name, "verify": 1}, specs) for name, specs in faults.items()]

    [weights] = launch_on_gpus(1, gpu_graphs.train, kind, runs, STEPS, FAULTY_FROM)

    assert weights[0] == weights[1]
    assert "is not verified" not in launch_on_gpus.output
    verdict = analyze(tmp_path / "sound")
    assert (verdict["verdict"], verdict["gaps"]) == ("clean", [])
    assert verdict["last_clean_step"] == STEPS - 1
    assert verdict["coverage"]["recompute"]["checked"] > 0.5
    barred = {
        each["name"] for each in verdict["kernels"]["unverified"] if each["reason"] == "graph"
    }
    assert barred == ({"aten::native_dropout"} if kind == "step" else set())
    if kind == "passes":
        compared = [
            row["step"] for row in dump(tmp_path / "sound", "checkpointing") if row["checked"]
        ]
        assert max(compared) == STEPS - 1
    for name in faults:
        proofs = [f for f in blamed(tmp_path / name) if f[:3] == ("proof", "gpu", 0)]
        # One mismatch at a time is confirmed, and the first may pass for rounding.
        assert [FAULTY_FROM <= step < STEPS for *_, step, _ in proofs] == [True]
        assert ("mm" if name == "gemm" else "shrink") in proofs[0][-1]
        assert list((tmp_path / name / "captures").glob("rank*.safetensors"))


@slow
def test_a_fault_in_one_launch_of_ten_is_confirmed_as_soon_as_in_eager_mode(
    launch_on_gpus, tmp_path
):
    gpus.need(simulator=True)
    onset, delays = 40, {}
    for kind in ("eager", "step"):
        outs = [tmp_path / f"{kind}{run}" for run in range(16)]
        runs = [({"out": out, "verify": 0.2}, [f"op=gemm,bit=3,rate={0.1 / 512}"]) for out in outs]
        launch_on_gpus(1, gpu_graphs.train, kind, runs, 100, onset)
        proofs = [[f[3] for f in blamed(out) if f[:2] == ("proof", "gpu")] for out in outs]
        delays[kind] = sorted(min(steps) - onset for steps in proofs)
    print(delays)
    assert sum(delays["step"]) <= 1.5 * sum(delays["eager"])


def test_watchers_in_turn_share_their_memory(launch_on_gpus, tmp_path):
    gpus.need(simulator=True)
    outs = [tmp_path / str(trial) for trial in range(3)]
    [held] = launch_on_gpus(1, gpu_graphs.trials_in_turn, outs)

    assert held[2] - held[0] < 64
    assert analyze(outs[2])["coverage"]["recompute"]["checked"] > 0
    assert blamed(outs[2]) == []


def test_a_replayed_step_is_captured_with_its_own_inputs_and_weights(launch_on_gpus, tmp_path):
    def captured_in(kind):
        settings = {"out": tmp_path / kind, "verify": 0, "capture_step": 5}
        launch_on_gpus(1, gpu_graphs.train, kind, [(settings, ())], 7)
        [path] = captures.files_in(tmp_path / kind)
        manifest, tensors = captures.read(path)
        [call] = [call for call in manifest["calls"] if call["step"] == 5]
        assert call["has_own_weights"] and call["missing"] is None
        keys = [form["key"] for form in (*call["inputs"], *call["gradients"])]
        return [tensors[key].tolist() for key in (*keys, "model0.0.up.weight")]

    assert captured_in("watched late") == captured_in("eager")


def test_ddps_captured_all_reduces_are_checked_so_a_lone_replica_is_charged(launch_on_gpus, out):
    gpus.need(3, simulator=True)
    launch_on_gpus(3, gpu_graphs.ddp_in_a_graph, out, 18, 15)

    assert [finding[:4] for finding in blamed(out)] == [("proof", "gpu", 1, 15)]
