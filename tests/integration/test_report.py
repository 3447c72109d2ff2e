"""The report, in a real browser."""

import contextlib
import json
import math
import shutil
import statistics

import pytest
from conftest import BIN, ROOT, analyze, dump, run, sdcwatch
from fleets import NODES, training

HOSTILE = "</script><b>x</b><!--<img src=x onerror=alert(1)>"
# The rows of the heat map that have the colour of a finding, as ranks, and how many such pixels.
MARKED = """() => {
  const { graph } = charts[0], canvas = document.querySelector("#ranks canvas");
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data, width } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const bad = [1, 3, 5].map((at) => parseInt(colour("bad").slice(at, at + 2), 16)), rows = [];
  for (let at = 0; at < data.length; at += 4)
    if (bad.every((part, i) => part === data[at + i])) rows.push(Math.floor(at / 4 / width));
  return [graph.toDataYCoord((rows[0] + rows.at(-1)) / 2), rows.length];
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def view(browser, tmp_path):
    """Writes a report and opens it. No page may complain, or ask for anything."""
    troubles = []
    with contextlib.closing(
        browser.new_context(viewport={"width": 1280, "height": 800})
    ) as context:

        def open_report(*words, scheme="light"):
            path = tmp_path / f"report-{len(context.pages)}.html"
            assert (
                json.loads(sdcwatch("report", *words, "-o", path, "--json").stdout)["bytes"] < 5e6
            )
            page = context.new_page()
            page.emulate_media(color_scheme=scheme)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda trouble: troubles.append(str(trouble)))
            page.on(
                "request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url)
            )
            page.goto(path.as_uri())
            return page

        yield open_report
    assert troubles == []


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    out = tmp_path_factory.mktemp("faulty")
    run(*training(out, NODES, "gpu-3", steps=40))
    return out


def hover(page, chart, step, row):
    page.evaluate(f"charts[{chart}].box.scrollIntoView()")
    box = page.evaluate(f"charts[{chart}].box.getBoundingClientRect().toJSON()")
    x, y = page.evaluate(f"charts[{chart}].graph.toDomCoords({step}, {row})")
    page.mouse.move(box["x"] + x, box["y"] + y)
    return page.evaluate(f"charts[{chart}].box.nextSibling.textContent")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_answer_and_the_faulty_rank_are_on_the_first_screen(view, faulty, scheme):
    page = view(faulty, scheme=scheme)

    answer = page.inner_text("#answer")
    for text in ("CORRUPT", "rank 2 on node gpu-3: gpu-3-card0", "--exclude=gpu-3", "--stop"):
        assert text in answer
    assert f"Last clean step\n{analyze(faulty)['last_clean_step'] or 'none'}" in answer
    rank, pixels = page.evaluate(MARKED)
    assert round(rank) == 2 and pixels > 1000
    assert page.evaluate("charts[0].box.getBoundingClientRect().bottom") < 800
    assert page.get_attribute("html", "data-theme") == scheme
    page.click("#theme")
    assert page.get_attribute("html", "data-theme") != scheme and page.evaluate(MARKED)[1] > 1000
    page.click("#answer a")
    assert "Validated on" in page.inner_text("#runbook-silent-corruption")


def test_a_log_whose_records_take_turns_gives_the_same_norms(view, tmp_path):
    lines = []
    for budget in ("100000", "512"):
        run(*training(tmp_path / budget, NODES), env={"SDCWATCH_LOG_BYTES_PER_STEP": budget})
        lines.append(view(tmp_path / budget).evaluate("series.gradient.lines[0].flat()"))

    assert any("fold" in row for row in dump(tmp_path / "512") if row["type"] == "gradient")
    assert lines[1] == pytest.approx(lines[0], rel=1e-4)


def test_the_charts_hold_the_figures_that_were_logged(view, faulty):
    rows = [row for row in dump(faulty) if row["type"] == "gradient" and row["step"] == 20]
    norms = [math.hypot(*(row["l2_norm"] for row in rows if row["rank"] == r)) for r in range(4)]
    peers = norms[:2] + norms[3:]
    page = view(faulty)

    point = page.evaluate("series.gradient.lines[2][20]")
    expected = [20, norms[2], min(peers), statistics.median(peers), max(peers)]
    assert point == pytest.approx(expected, rel=1e-4)
    place, value = hover(page, 0, 20, 2).split(": ")
    assert place == "step 20, rank 2 (gpu-3)"
    assert float(value.split()[0]) == pytest.approx(norms[2] / statistics.median(peers), rel=0.03)
    titles = " ".join(page.locator("h2").all_inner_texts())
    for title in ("histograms of rank 2", "a peer", "Replica divergence", "waiting", "Coverage"):
        assert title in titles


def test_a_drag_zooms_all_charts_and_a_double_click_goes_back(view, faulty):
    page = view(faulty)
    windows = "charts.map((chart) => chart.graph.xAxisRange().map(Math.round).join())"
    whole = page.evaluate(windows)

    hover(page, 0, 10, 1)
    page.mouse.down()
    hover(page, 0, 20, 1)
    page.mouse.up()

    assert page.evaluate(windows) == ["10,20"] * len(whole)
    page.click("#ranks button[value=wait]")
    assert page.evaluate(windows) == ["10,20"] * len(whole)
    page.dblclick("#ranks .plot")
    assert page.evaluate(windows) == whole


def test_one_rank_in_16384_shows(view, tmp_path):
    run(BIN / "generated_job", tmp_path / "job", "16384", "64", "9000")
    page = view(tmp_path / "job")

    rank, pixels = page.evaluate(MARKED)
    assert "rank 9000 on n1125" in page.inner_text("h1")
    assert abs(rank - 9000) < 200 and pixels > 1000
    assert "9000" in hover(page, 0, 50, 9000)


def test_a_job_s_name_stays_text_in_both_reports(view, fleet):
    run(BIN / "odd_names", fleet.folder / "jobs/odd", HOSTILE)
    fleet("ingest")
    fleet("repair", HOSTILE)
    job, whole = view(fleet.folder / "jobs/odd"), view("--config", fleet.config)
    whole.click("#cards summary")

    assert f"job {HOSTILE}," in job.inner_text("#subject")
    assert job.evaluate("series.replica.lines[1][0][1]") > 0
    for page in (job, whole):
        assert HOSTILE in page.inner_text("main")
        assert page.locator("img, b:text-is('x')").count() == 0


@pytest.mark.parametrize("job", ["training", "collectives", "pytorch", "verified", "replayed"])
def test_every_sample_opens_with_the_judge_s_verdict(view, job):
    folder = ROOT / "tests/data/v1" / job

    assert view(folder).text_content("#verdict") == analyze(folder)["verdict"]


def test_a_missing_rank_is_shown_as_missing(view, tmp_path):
    run(*training(tmp_path / "job", NODES))
    shutil.rmtree(tmp_path / "job/gpu-2")
    page = view(tmp_path / "job")

    assert "evidence is missing" in page.inner_text("h1")
    assert hover(page, 0, 5, 1) == "step 5, rank 1: no evidence"


def test_the_fleet_s_report_has_states_histories_refusals_and_ages(view, fleet):
    fleet.set({"inventory.file": str(ROOT / "tests/data/servers.csv")})
    fleet.train("bad", bad="gpu-3")
    fleet("ingest")
    fleet.ail("gpu-1", "fan")
    page = view("--config", fleet.config)
    page.click("#cards summary:has-text('gpu-3')")

    assert page.text_content("#verdict") == "refusing"
    assert page.locator(".nodes > *").all_inner_texts() == ["", "", "Q", ""]
    assert "the limit is 1 node out of 4; 2 of the 2 nodes share PDU p1" in page.inner_text("main")
    assert "proof by recompute" in page.inner_text("#cards table")
    assert sum(map(int, page.locator("#ages td:nth-child(2)").all_inner_texts())) == 2


def test_it_replaces_no_other_file(faulty, tmp_path):
    (tmp_path / "fleet.db").write_text("kept")

    refusal = sdcwatch("report", faulty, "-o", tmp_path / "fleet.db", status=2).stderr
    assert "not an HTML file" in refusal
    assert "rank 9" in sdcwatch("report", faulty, "--rank", "9", status=2, cwd=tmp_path).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
