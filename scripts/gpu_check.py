"""Builds, tests and measures everything that needs a GPU, and writes build/gpu-check.md.

It downloads nothing. It takes libraries from the system, or from build/kit, and uses the torch of
the Python that runs it. The exit status is 1 if a stage has failed or run out of time.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "build/kit"
RESULTS = ROOT / "build/gpu-check.md"
KEPT_CHARACTERS = 20_000
CORES = len(os.sched_getaffinity(0))


@dataclass
class Stage:
    name: str
    outcome: str
    seconds: float = 0
    output: str = ""


class Check:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.stages: list[Stage] = []
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self._deadline = time.monotonic() + seconds
        self._env = os.environ | {"BUILD_DIR": str(folder), "PYTHONUNBUFFERED": "1"}
        self._prepend("CMAKE_PREFIX_PATH", KIT / "usr")
        self._prepend("PATH", self.python.parent)
        with contextlib.suppress(ImportError):
            nccl = importlib.util.find_spec("nvidia.nccl")
            for place in (nccl and nccl.submodule_search_locations) or ():
                self._env.setdefault("NCCL_HOME", place)

    def run(
        self, name: str, *command: object, limit: float = 120, unless: str = "", partly: int = 0
    ) -> bool:
        """`unless` is a reason for skipping it. The status `partly` means that it skipped some."""
        start = time.monotonic()
        limit = min(limit, self._deadline - start)
        if unless or limit <= 0:
            return self._note(Stage(name, f"skipped: {unless}" if unless else "out of time"))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            words = list(map(str, command))
            process = subprocess.Popen(
                words, cwd=ROOT, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = process.wait(limit)
                known = {partly: "skipped in part", 0: "passed"}
                outcome = known.get(status, f"failed with status {status}")
            except subprocess.TimeoutExpired:
                outcome = "out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = f"$ {' '.join(words)}\n{log.read()[-KEPT_CHARACTERS:]}"
        return self._note(Stage(name, outcome, time.monotonic() - start, output))

    def _prepend(self, variable: str, path: Path) -> None:
        self._env[variable] = os.pathsep.join(filter(None, [str(path), self._env.get(variable)]))

    def _note(self, stage: Stage) -> bool:
        self.stages.append(stage)
        print(f"{stage.name}: {stage.outcome} ({stage.seconds:.0f} s)", flush=True)
        lines = ["# GPU check", "", "| stage | outcome | seconds |", "|---|---|---|"]
        lines += [f"| {s.name} | {s.outcome} | {s.seconds:.0f} |" for s in self.stages]
        lines += [f"\n## {s.name}\n\n~~~~\n{s.output}\n~~~~" for s in self.stages if s.output]
        RESULTS.write_text("\n".join(lines) + "\n")  # Each time, in case the machine is taken away.
        return stage.outcome == "passed"


def count_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("GPU-")


def lacking(program: str) -> str:
    return "" if shutil.which(program) else f"needs {program}"


def build_programs(check: Check) -> str:
    """Gives the reason for skipping what depends on it, if there is one."""
    targets = ["cuda_tests", "sdcwatch_cli", "sdcwatch_probe", "sdcwatch_preload", "train_cuda"]
    targets += ["nccl_job_plain", "nccl_job_wrapped", "nccl_job_monitored", "reentrant_nccl"]
    targets += ["nccl_job_newer", "nccl_job_unknown"]
    targets += ["bench_gpu_scan", "bench_gpu_passes", "bench_hook", "all_kernels"]
    generator = ["-GNinja"] if shutil.which("ninja") else []  # Make builds named targets in turn.
    build = ("cmake", "--build", check.folder, "-j", CORES, "--target", *targets)
    is_built = check.run("configure", "cmake", "--preset", "gpu", "-B", check.folder, *generator)
    return "" if is_built and check.run("build", *build, limit=600) else "the build has failed"


def build_package(check: Check) -> str:
    if importlib.util.find_spec("torch") is None:
        return "needs torch"
    venv.create(check.folder / "venv", symlinks=True)
    [packages] = (check.folder / "venv").glob("lib/python*/site-packages")
    borrowed = [*site.getsitepackages(), site.getusersitepackages(), str(KIT / "python")]
    (packages / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
    settings = [f"build-dir={check.folder}/python", "cmake.define.CMAKE_CUDA_ARCHITECTURES=native"]
    install = ("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-I")
    words = [f"--config-settings={setting}" for setting in settings]
    is_built = check.run("build the package", check.python, *install, *words, ROOT, limit=600)
    return "" if is_built else "the package's build has failed"


def test_programs(check: Check, gpus: int, unless: str) -> None:
    programs = check.folder / "bin"
    for tag in ("scan", "large", "ring", "monitor", "torch", "verify", "graph", "reset", "nccl"):
        why = unless or ("needs 3 GPUs" if tag == "nccl" and gpus < 3 else "")
        check.run(f"CUDA tests: {tag}", programs / "cuda_tests", f"[{tag}]", limit=60, unless=why)
    pytest = (check.python, "-m", "pytest", "-q", "-n4", "tests/integration/test_nccl.py")
    check.run("NCCL jobs", *pytest, unless=unless or ("needs 4 GPUs" if gpus < 4 else ""))


def test_package(check: Check, unless: str) -> None:
    files = sorted(path.relative_to(ROOT) for path in ROOT.glob("tests/python/test_gpu*.py"))
    workers = f"-n{max(1, CORES // 2)}"
    pytest = ("env", "SLOW_TESTS=1", check.python, "-m", "pytest", "-q", workers, *files)
    check.run("PyTorch tests", *pytest, limit=600, unless=unless)


def test_health(check: Check, gpus: int, unless: str) -> None:
    """Status 2 means that a check could not run, as without a BMC. The output says which."""
    for words in ("doctor", "health watch --once", "health bootstrap", "health fabric --mib 256"):
        why = unless or ("needs 2 GPUs" if "fabric" in words and gpus < 2 else "")
        command = (check.folder / "bin/sdcwatch", *words.split())
        check.run(words, *command, limit=40, unless=why, partly=2)


def sanitize(check: Check, unless: str) -> None:
    for tool, tags in [
        ("memcheck", "[scan],[torch],[verify],[graph]"),
        ("racecheck", "[torch]"),
        ("synccheck", "[scan]"),
    ]:
        words = ("--tool", tool, "--error-exitcode", 1, check.folder / "bin/cuda_tests", tags)
        why = unless or lacking("compute-sanitizer")
        check.run(f"compute-sanitizer: {tool}", "compute-sanitizer", *words, unless=why)


def measure(check: Check, no_programs: str, no_package: str) -> None:
    for name in ("bench_gpu_scan", "bench_gpu_passes", "bench_hook"):
        check.run(name, check.folder / "bin" / name, limit=40, unless=no_programs)
    count = (sys.executable, "bench/hot_loop.py", check.folder / "tests/cuda/liball_kernels.a")
    check.run("instructions", *count, limit=40, unless=no_programs or lacking("cuobjdump"))
    check.run("the hooks' time", check.python, "bench/torch_host.py", limit=60, unless=no_package)
    check.run("CUDA graphs", check.python, "bench/torch_graphs.py", limit=90, unless=no_package)


def time_jobs(check: Check, gpus: int, no_package: str) -> None:
    torchrun = (check.python, "-m", "torch.distributed.run", "--standalone")
    for layout in ("alone", "ddp", "fsdp"):
        ranks = 1 if layout == "alone" else gpus
        why = no_package or ("needs 2 GPUs" if layout != "alone" and gpus < 2 else "")
        why = why or ("" if importlib.util.find_spec("transformers") else "needs transformers")
        job = (f"--nproc-per-node={ranks}", "bench/torch_gpu.py", "--layout", layout)
        check.run(f"step time: {layout}", *torchrun, *job, limit=600, unless=why)


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=float, default=580, help="the limit for all of it")
    options.add_argument("--build", type=Path, default=ROOT / "build/gpu", metavar="DIR")
    arguments = options.parse_args()
    if why := "needs an NVIDIA GPU" if (gpus := count_gpus()) == 0 else lacking("nvcc"):
        sys.exit(f"gpu-check {why}")
    RESULTS.parent.mkdir(exist_ok=True)
    check = Check(arguments.build.resolve(), arguments.seconds)
    check.run("machine", "sh", "-c", "nvidia-smi && nvcc --version && c++ --version && nproc")
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build_package, check)
        no_programs, no_package = build_programs(check), building.result()

        measure(check, no_programs, no_package)  # These two have the GPUs to themselves.
        test_health(check, gpus, no_programs)
        testing = pool.submit(test_package, check, no_package)
        sanitizing = pool.submit(sanitize, check, no_programs)
        test_programs(check, gpus, no_programs)
        testing.result()
        sanitizing.result()
    time_jobs(check, gpus, no_package)  # Last, since it takes what time there is.
    print(f"The results are in {RESULTS}")
    return int(any(not s.outcome.startswith(("passed", "skipped")) for s in check.stages))


if __name__ == "__main__":
    sys.exit(main())
