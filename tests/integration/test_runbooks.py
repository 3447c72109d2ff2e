import datetime
import json
import re

import pytest
from conftest import ROOT, analyze, sdcwatch
from usage import assert_has_options

PAGES = sorted((ROOT / "docs/runbooks").glob("*.md"))
OWN = (
    "# Ours\r\n\r\n* **Last reviewed:** 1 March 2030\r\n* Reviewed by: SRE\r\n"
    "* Validated on: Hopper\r\n* Prerequisites: a pager\r\n* Covers: ecc-errors, gpu-fault\r\n"
)


def runbook(*words, **options):
    return json.loads(sdcwatch("runbook", *words, "--json", **options).stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_program_has_the_page_and_the_page_s_commands_exist(page):
    text = page.read_text()

    assert sdcwatch("runbook", page.stem).stdout == text
    assert re.findall(r"^## (.*)", text, re.M) == ["Commands", "Decide", "Escalate"]
    group = r"(?:fleet |health |incidents )?"
    for command, rest in re.findall(
        rf"(?:^|`|&& )sdcwatch ({group}[a-z-]+)([^`#&\n]*)", text, re.M
    ):
        if command != "itself":
            assert_has_options(command, rest)


def test_the_check_lists_what_was_not_reviewed_in_90_days():
    books = runbook()["runbooks"]
    oldest = min(books, key=lambda book: book["last_reviewed"])
    due = datetime.date.fromisoformat(oldest["last_reviewed"]) + datetime.timedelta(90)

    assert {book["name"] for book in books} == {page.stem for page in PAGES}
    runbook("--check", "--today", str(due))
    late = runbook("--check", "--today", str(due + datetime.timedelta(1)), status=1)
    assert oldest["name"] in {each["name"] for each in late["overdue"]}


def test_a_site_s_own_goes_first_and_the_check_names_what_it_lacks(tmp_path):
    (tmp_path / "cards.md").write_text(OWN, encoding="utf-8-sig")
    (tmp_path / "straggler.md").write_text("# Slow\n\nRestart it.\n")
    env = {"SDCWATCH_RUNBOOKS": str(tmp_path)}

    assert runbook("gpu-fault", env=env)["last_reviewed"] == "2030-03-01"
    assert runbook("storm-guard", env=env)["path"] is None
    found = runbook("--check", "--site-only", "--today", "2030-04-01", env=env, status=1)
    assert {each["name"] for each in found["flawed"]} == {"straggler"}
    assert {page.stem for page in PAGES} - {each["name"] for each in found["missing"]} == {
        "ecc-errors",
        "gpu-fault",
        "straggler",
    }


def test_findings_and_alert_rules_name_their_runbooks():
    rules = (ROOT / "deploy/alerts.yaml").read_text()
    links = re.findall(r"runbook_url: .*\}\}/(.*)\.md", rules)

    assert len(links) == rules.count("- alert:")
    assert set(links) - {page.stem for page in PAGES} == {"{{ $labels.runbook }}"}
    [finding] = analyze(ROOT / "tests/data/v1/training")["findings"]
    assert finding["runbook"] == "silent-corruption"
    assert "silent-corruption" in sdcwatch("runbook", "nothing", status=2).stderr
