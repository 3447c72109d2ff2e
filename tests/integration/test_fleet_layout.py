"""Rules for the program's source that the compiler cannot enforce."""

import re

from conftest import BIN, ROOT, run

LEDGER = ROOT / "tools/site/fleet/ledger"
SQL = re.compile(
    r"""
      "[^"\n]* \b(SELECT|INSERT|UPDATE|DELETE|WHERE|ORDER\ BY|PRAGMA)\b   # a statement
    | \b(load_(cards|nodes|entries|incidents)|list_evidence) \( [^(),]+ ,  # a condition
    | \bledger_? (\.|->) (query|run|run_rows|rows|number|text) \(
    """,
    re.VERBOSE,
)


def test_sql_stays_in_the_ledger():
    with_sql = {path for path in (ROOT / "tools").rglob("*.[ch]pp") if SQL.search(path.read_text())}

    assert LEDGER / "schema.hpp" in with_sql
    assert {path for path in with_sql if path.parent != LEDGER} == set()


def test_the_program_starts_without_the_libraries_that_only_some_commands_use():
    linked = run("ldd", BIN / "sdcwatch").stdout

    assert "libc.so" in linked
    assert not re.findall(r"curl|libpq|httplib|libssl|libcrypto|brotli|toml", linked)
