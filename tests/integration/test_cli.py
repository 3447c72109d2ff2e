import csv
import io
import json
import subprocess

import pytest
from conftest import BIN, ROOT, analyze, blamed, dump, gaps, run, sdcwatch

SAMPLES = ROOT / "tests/data/v1"
SAMPLE = SAMPLES / "training"


@pytest.mark.parametrize(
    ("job", "findings"),
    [
        ("training", [("proof", "gpu", 2, 2)]),
        ("collectives", []),
        ("pytorch", []),
        ("budgeted", []),
        ("verified", [("proof", "gpu", 2, 2)]),
    ],
)
def test_the_samples_of_format_1_still_read_whole(job, findings):
    verdict = analyze(SAMPLES / job)
    assert blamed(verdict) == findings
    assert gaps(verdict) == ({"unwatched"} if job == "pytorch" else set())
    kept = (SAMPLES / f"{job}.jsonl").read_text().splitlines()
    rows = [row for row in dump(SAMPLES / job) if row["rank"] == 2]
    for row, line in zip(rows, kept, strict=True):
        assert row.items() >= json.loads(line).items()


def test_the_sample_with_journals_a_judgement_and_a_decision_still_reads_whole():
    """The size cap has removed the steps of its fault."""
    verdict = analyze(SAMPLES / "lineage")
    assert (blamed(verdict), gaps(verdict)) == ([("proof", "unplaced", 2, 20)], set())
    plan = json.loads(sdcwatch("checkpoint", SAMPLES / "lineage", "--json").stdout)
    assert [start["basis"] for start in plan["starts"]] == ["fresh", "content"]
    listed = [(c["step"], c["state"], bool(c["accepted"])) for c in plan["checkpoints"]]
    assert listed == [(40, "cleared", True), (30, "cleared", True), (10, "cleared", False)]
    assert plan["resume_from"]["accepted"]["reason"] == "one low bit"


def test_the_sample_with_kinds_of_kernel_still_reads_whole():
    verdict = analyze(SAMPLES / "kernels")
    assert blamed(verdict) == [("proof", "gpu", 2, 6)]
    assert "had the same operands" in verdict["findings"][0]["detail"]
    assert [kernel["name"] for kernel in verdict["kernels"]["unverified"]] == ["my::op"]
    kept = (SAMPLES / "kernels.jsonl").read_text().splitlines()
    rows = [
        row
        for row in dump(SAMPLES / "kernels")
        if row["rank"] == 2 and row["type"] in ("kernel", "call", "trial")
    ]
    for row, line in zip(rows, kept, strict=True):
        assert row.items() >= json.loads(line).items()


def test_the_sample_with_a_ranks_own_work_and_a_faulty_sm_still_reads_whole():
    [drift] = analyze(SAMPLES / "work")["findings"]
    assert (drift["component"], drift["first_step"]) == ("software", 5)
    assert "had aten::clamp_ write" in drift["detail"]
    [fault] = analyze(SAMPLES / "sms")["findings"]
    assert fault["grade"] == "proof" and "among SMs 10, 11," in fault["detail"]


def test_the_sample_of_a_slow_job_that_hangs_still_reads_whole():
    found = analyze(SAMPLES / "progress")["findings"]
    assert [(each["kind"], each["rank"]) for each in found] == [("slow", 1), ("hang", 2)]
    last = {row["type"]: row for row in dump(SAMPLES / "progress") if row["rank"] == 0}
    for kept in map(json.loads, (SAMPLES / "progress.jsonl").read_text().splitlines()):
        assert last[kept["type"]].items() >= kept.items()


@pytest.mark.parametrize(
    "job",
    [
        "training",
        "collectives",
        "pytorch",
        "verified",
        "progress",
        "budgeted",
        "kernels",
        "work",
        "sms",
    ],
)
def test_csv_holds_all_that_json_lines_does(job):
    table = list(
        csv.DictReader(io.StringIO(sdcwatch("dump", SAMPLES / job, "--format", "csv").stdout))
    )
    for cells, row in zip(table, dump(SAMPLES / job), strict=True):
        for key, value in row.items():
            cell = cells[key]
            assert (cell if isinstance(value, str) else json.loads(cell or "null")) == value


def test_dump_gives_the_figures_that_were_recorded(tmp_path):
    run(BIN / "odd_names", tmp_path, "w")
    rows = [
        json.loads(line) for line in sdcwatch("dump", tmp_path, "--rank", "2").stdout.splitlines()
    ]
    rows = [row for row in rows if row["type"] not in ("moment", "pulse")]
    assert [row["type"] for row in rows] == ["rank", "group", "replica", "step", "closed"]
    assert (
        rows[2].items() >= {"rank": 2, "site": "w", "count": 2, "l2_norm": 5, "abs_max": 4}.items()
    )


@pytest.mark.parametrize(
    "name", ['=SUM(A1),"x"\nline', "\x1b[2J\x9b{}%s\r", "../größe/重み", b"\xff\xfe"]
)
def test_names_stay_text(tmp_path, name):
    out = tmp_path / "out"
    run(BIN / "odd_names", out, name)
    text = name if isinstance(name, str) else "\ufffd\ufffd"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert analyze(out)["findings"][0]["site"] == text

    shown = sdcwatch("analyze", out, status=1).stdout
    assert shown.count("\n") == 9
    assert not set(shown) & set("\x1b\x9b\r")

    raw = subprocess.check_output([BIN / "sdcwatch", "dump", out, "--format", "csv"])
    cells = list(csv.DictReader(io.StringIO(raw.decode(errors="replace"), newline="")))[2]
    assert cells["site"] == ("'" if text.startswith("=") else "") + text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analyze", "nowhere"], "nowhere does not exist"),
        (["analyze", "."], "is empty"),
        (["analyze", ROOT / "LICENSE"], "has no sdcwatch header"),
        (["analyze", ROOT / "docs"], "only other files"),
        (["analyze", SAMPLE, "--job", "other"], "no job 'other'"),
        (["analyze", SAMPLE, "--interval", "1"], "--follow"),
        (["analyze", SAMPLE, "--follow", "--interval", "nan"], "--interval"),
        (["dump", SAMPLE, "--rank", "9"], "no log of rank 9"),
        (["dump", SAMPLE, "--format", "xml"], "xml"),
        (["frobnicate"], "frobnicate"),
        ([], "analyze"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(tmp_path, arguments, message):
    assert message in sdcwatch(*arguments, status=2, cwd=tmp_path).stderr


def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        assert subprocess.run([BIN / "sdcwatch", "analyze", SAMPLE], stdout=full).returncode == 2


def test_the_program_needs_no_library_that_a_bare_image_lacks():
    assert "fmt" not in run("ldd", BIN / "sdcwatch").stdout
