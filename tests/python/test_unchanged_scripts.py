"""Fresh interpreters under real launchers, which know of sdcwatch only from the environment."""

import importlib.util
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import EXAMPLES, PROGRAM, ROOT, analyze, assert_clean, dump, run, slow, weights_in

WITH_SLURM = ROOT.parent / "shared/with-slurm"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]

# Its workers and its child all make optimizers and train, and must leave no log.
WITH_HELPERS = """
import subprocess, sys, torch

def train(steps):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in steps:
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()

class Data(list):
    def __getitem__(self, index):
        train(range(1))
        return index

def steps():
    for context in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader
        yield from loader(Data([0]), num_workers=1, multiprocessing_context=context)
    subprocess.run([sys.executable, __file__, "child"], check=True)

if __name__ == "__main__":
    train(range(1) if sys.argv[1:] else steps())
    print("trained")
"""
TINY = """
import torch
model = torch.nn.Linear(4, 4)
for _ in range(2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
print("trained")
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@slow
def test_distilgpt2_is_fine_tuned_under_sdcwatch_run(out, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download the model: {error}")

    script = [EXAMPLES / "finetune_trainer.py", "--steps", 4]
    result = run(PROGRAM, "run", "--out", out, "--", *TORCHRUN, 2, *script, cwd=tmp_path)

    assert result.stderr.count("verdict: clean") == 1 and "sdcwatch: warning" not in result.stderr
    assert assert_clean(out, 4)["coverage"]["replica"]["checked"] == 1
    assert len(dump(out, "training_loss")) == 4


@slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")
def test_the_deepspeed_launcher_and_a_script_that_also_calls_watch(out):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", 2]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", free_port()]

    result = run(
        PROGRAM, "run", "--out", out, "--", *launcher, EXAMPLES / "train_deepspeed.py", "--steps", 3
    )

    assert "verdict: clean" in result.stderr and assert_clean(out, 3)["attempts"] == 1


def test_with_one_command_on_each_node_only_one_judges(out):
    job = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "LOCAL_RANK": "0",
    }
    command = [
        PROGRAM,
        "run",
        "--out",
        out,
        "--",
        sys.executable,
        EXAMPLES / "demo.py",
        "--steps",
        "3",
    ]
    nodes = [
        subprocess.Popen(
            ["env", *(f"{k}={v}" for k, v in job.items()), f"RANK={rank}", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]

    outputs = [node.communicate()[0] for node in nodes]

    assert [output.count("verdict: clean") for output in outputs] == [1, 0], outputs
    assert len(weights_in("".join(outputs))) == 2 and "".join(outputs).count("sdcwatch:") == 1


@slow
@pytest.mark.skipif(not WITH_SLURM.exists(), reason="nothing here starts a Slurm cluster")
@pytest.mark.parametrize("outside", [True, False])
def test_under_srun_one_judge_names_the_rank_and_its_node(out, outside):
    watch, srun = [PROGRAM, "run", "--out", out, "--"], ["srun", "--nodes", 3]
    task = ["sh", "-c", 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$@"', "sh"]
    task += [
        sys.executable,
        EXAMPLES / "demo.py",
        "--steps",
        9,
        "--faulty-rank",
        1,
        "--fault",
        "optimizer",
        "--faulty-step",
        4,
    ]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    result = run(WITH_SLURM, *(watch + srun if outside else srun + watch), *task, env=env)

    assert result.stderr.count("verdict: corrupt (job 1, 3 ranks, 9 steps)") == 1, result.stderr
    assert "proof at step 4: rank 1 on node gpu-2" in result.stderr


def test_a_site_turns_it_on_and_it_stays_out_of_workers_and_children(out, tmp_path):
    (tmp_path / "train.py").write_text(WITH_HELPERS)

    result = run(
        sys.executable, tmp_path / "train.py", env={"SDCWATCH_AUTO": 1, "SDCWATCH_OUT": out}
    )

    assert result.stderr.count("sdcwatch:") == 1 and len(list(out.glob("*/*.sdcw"))) == 1
    assert [row["step"] for row in dump(out, "gradient") if row.get("site") == "0.weight"] == [0, 1]


@pytest.mark.parametrize(
    "variables", [{}, {"SDCWATCH_AUTO": 0}, {"SDCWATCH_AUTO": 1, "SDCWATCH_DISABLE": 1}]
)
def test_unless_it_is_on_nothing_is_hooked(variables):
    script = "import sys; print([f for f in sys.meta_path if 'sdcwatch' in type(f).__module__])"

    assert run(sys.executable, "-c", script, env=variables).stdout == "[]\n"


@pytest.fixture
def without_a_binding(tmp_path):
    """The package as it is beside a torch that the wheel was not built for, with no compiler."""
    package = Path(importlib.util.find_spec("sdcwatch").origin).parent
    shutil.copytree(
        package, tmp_path / "site/sdcwatch", ignore=shutil.ignore_patterns("prebuilt", "lib")
    )
    shutil.copy(package.with_name("_sdcwatch_binding.py"), tmp_path / "site")
    return {"PYTHONPATH": tmp_path / "site", "CXX": "no-such-c++", "SDCWATCH_CACHE": tmp_path}


def test_a_job_that_would_not_be_watched_is_not_started(out, without_a_binding):
    command = (PROGRAM, "run", "--out", out, "--", sys.executable, "-c", TINY)

    result = run(*command, env=without_a_binding, status=2)

    assert "there is no C++ compiler no-such-c++" in result.stderr and result.stdout == ""


def test_an_error_at_start_up_costs_one_warning_and_a_gap(out, without_a_binding):
    env = without_a_binding | {"SDCWATCH_AUTO": 1, "SDCWATCH_OUT": out}

    result = run(sys.executable, "-c", TINY, env=env)

    [warning] = [line for line in result.stderr.splitlines() if "sdcwatch: warning" in line]
    assert result.stdout == "trained\n" and "no C++ compiler" in warning
    [gap] = [gap for gap in analyze(out)["gaps"] if gap["kind"] == "unwatched"]
    assert "no C++ compiler" in gap["detail"]


def test_a_sites_mistyped_variable_leaves_no_job_unwatched(out):
    env = {"SDCWATCH_AUTO": 1, "SDCWATCH_OUT": out, "SDCWATCH_JOBID": 7}

    told = run(sys.executable, "-c", TINY, env=env).stderr

    assert "did you mean SDCWATCH_JOB_ID?" in told and analyze(out)["steps"] == 2


@pytest.mark.parametrize("is_unchanged", [True, False])
def test_transformer_engine_gets_the_shim_from_sdcwatch_run_or_else_is_a_gap(
    out, tmp_path, is_unchanged
):
    package = Path(importlib.util.find_spec("sdcwatch").origin).parent
    if not (package / "lib/libsdcwatch_gemm.so").exists():
        pytest.skip("the package was built without CUDA")
    (tmp_path / "transformer_engine.py").touch()
    script = "import transformer_engine\n" + TINY
    watch = "import sdcwatch; sdcwatch.watch(model, optimizer).step()"
    launcher = [PROGRAM, "run", "--out", out, "--"] if is_unchanged else []
    env = {"PYTHONPATH": tmp_path, "SDCWATCH_OUT": out}

    run(*launcher, sys.executable, "-c", script + ("" if is_unchanged else watch), env=env)

    verdict = analyze(out)
    missed = [gap for gap in verdict["gaps"] if "Transformer Engine" in gap["detail"]]
    assert verdict["steps"] > 0 and len(missed) == (0 if is_unchanged else 1)
