import csv
import io
import json

import pytest
from conftest import BIN, ROOT, run, sdcwatch
from fleets import NODES, training

SERVERS = ROOT / "tests/data/servers.csv"


@pytest.fixture
def site(fleet):
    """Incident 1 is corruption on gpu-3, and 2 an ECC error on gpu-1."""
    fleet.set({"inventory.file": str(SERVERS)})
    fleet.set({"guards.max_out_share": 1, "guards.max_per_hour_share": 1})
    command = ["env", "SDCWATCH_SOFTWARE=image 24.10", "SDCWATCH_JOB_ID=bad"]
    run(*command, *training(fleet.folder / "jobs/bad", NODES, "gpu-3"))
    fleet("ingest")
    fleet.ail("gpu-1", "xid", site="Xid 48", model="NVIDIA A100-SXM4-80GB", detail="=1+1")
    return fleet


def test_incidents_are_found_by_text_generation_software_and_mode(site):
    site.incidents("note", 1, "the Riser was loose")

    for words, ids in {
        (): [2, 1],
        ("xid 48",): [2],
        ("riser",): [1],
        ("%",): [],
        ("--generation", "ampere"): [2],
        ("--generation", "hopper"): [],
        ("--software", "24.10", "--node", "gpu-3"): [1],
        ("--software", "25.01"): [],
        ("--mode", "ecc"): [2],
    }.items():
        found = site.incidents("list", *words, "--json")["incidents"]
        assert [each["id"] for each in found] == ids, words


def test_the_timeline_runs_from_the_finding_to_the_release(site):
    site("release", "gpu-3", "--override", "reseated")

    shown = site.incidents("show", 1, "--json")

    events = [(each["kind"], each.get("outcome")) for each in shown["timeline"]]
    assert (shown["state"], events[0]) == ("repaired", ("finding", None))
    assert events.index(("node", "quarantined")) < events.index(("incident", "repaired"))
    site.incidents("close", 1, "--reason", "again", status=2)
    site.incidents("show", 9, status=2)


def test_a_ticket_has_the_server_s_place_its_warranty_and_the_evidence(site):
    ticket = site.incidents("ticket", 1, "--json")

    place = [ticket[key] for key in ("server", "rack", "slot", "serial", "warranty")]
    assert place == ["gpu-3", "r2", "10", "SN-0003", "2025-01-31"]
    assert ticket["is_under_warranty"] is False
    assert site.incidents("ticket", 2, "--json")["is_under_warranty"] is True
    assert ticket["evidence"][0]["id"] in site.incidents("ticket", 1)


def test_a_review_says_what_became_of_the_model_and_what_is_unknown(site):
    review = site.incidents("review", 1, "--json")

    assert (review["state_corrupted"], review["reproduces"]) == ("presumed", "not_tried")
    assert [job["verdict"] for job in review["jobs"]] == ["corrupt"]
    (site.folder / "jobs/bad").rename(site.folder / "gone")
    assert "Job `bad`: unknown, since" in site.incidents("review", 1)


def test_nodes_that_fail_together_name_the_part_that_they_share(site):
    site.ail("gpu-3", "ecc")

    [part] = site.incidents("show", 2, "--json")["shared_parts"]

    assert part.startswith("2 of the 2 nodes share PDU p1")


def test_a_formula_stays_text_in_csv(fleet):
    run(BIN / "odd_names", fleet.folder / "jobs/odd", "=1+1")
    fleet("ingest")
    fleet("repair", "=1+1")
    inventory = fleet.folder / "servers.csv"
    inventory.write_text("node,rack\n=1+1,@A1\n")

    [listed] = csv.DictReader(io.StringIO(fleet.incidents("list", "--csv")))
    printed = fleet.incidents("ticket", 1, "--csv", "--inventory", inventory)
    [ticket] = csv.DictReader(io.StringIO(printed))

    assert (listed["node_id"], listed["job_id"], ticket["rack"]) == ("'=1+1", "'=1+1", "'@A1")


def inventory(path, *more, **options):
    return sdcwatch("fleet", "inventory", "--inventory", path, "--json", *more, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_inventory_reads_as_a_spreadsheet_saves_it(tmp_path, encoding):
    text = 'Servers, hall 2;;\r\n\r\n Node ;"Rack";In service;Price\r\nn1;"Süd; 2";05/03/2024;1\r\n'
    (tmp_path / "a.csv").write_text(
        text + "n2;;31/01/2023;\r\n;;;\r\nTotal;2;;1\r\n", encoding=encoding
    )

    read = json.loads(inventory(tmp_path / "a.csv").stdout)

    assert read["rows"] == [
        {"node": "n1", "rack": "Süd; 2", "in_service": "2024-03-05"},
        {"node": "n2", "in_service": "2023-01-31"},
    ]
    assert read["unused_columns"] == ["Price"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("node,in service\nn1,01/02/2024\n", "line 2: 01/02/2024 can be read two ways"),
        ("node,serial\n\nn1,1.32E+12\n", "line 3: the spreadsheet has rounded"),
        ('node,rack\nn1,"r1\nn2,r2\n', "line 2: a quote is never closed"),
        ("node,rack\nn1,r1\nn1,r2\n", "line 3: an earlier row gives n1 the rack 'r1'"),
        ("a,b\n1,2\n", "no heading row"),
        ("PK\3\4\x14\0", "save the file as CSV in UTF-8"),
    ],
)
def test_an_inventory_that_could_be_misread_is_refused(tmp_path, text, error):
    (tmp_path / "a.csv").write_text(text)

    assert error in inventory(tmp_path / "a.csv", status=2).stderr


@pytest.mark.parametrize(
    ("encoding", "error"),
    [
        ("utf-16", "is in UTF-16; save it as UTF-8"),
        ("utf-16-le", "line 1: this is not UTF-8 text; save the file as CSV in UTF-8"),
        ("cp1252", "line 3: this is not UTF-8 text; save the file as CSV in UTF-8"),
    ],
)
def test_an_inventory_in_another_encoding_is_refused_with_the_cure(tmp_path, encoding, error):
    (tmp_path / "a.csv").write_text("node,rack\nn1,r1\nn2,Süd\n", encoding=encoding)

    assert error in inventory(tmp_path / "a.csv", status=2).stderr


def test_a_broken_inventory_keeps_no_bad_node_in(fleet):
    fleet.set({"inventory.file": "absent.csv"})
    fleet.train("bad", bad="gpu-3")

    assert "without the inventory" in fleet.text("ingest").stderr
    assert fleet.states() == {"gpu-3": "quarantined"}


def test_an_inventory_too_long_to_hold_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.csv").write_text("node,rack\n" + "n,r\n" * 200_001)

    assert "line 200002: an inventory may have" in inventory(tmp_path / "a.csv", status=2).stderr
