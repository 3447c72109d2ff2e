"""What all commands have in common."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess

import pytest
from conftest import BIN, ROOT, run, sdcwatch
from usage import commands

SAMPLE = ROOT / "tests/data/v1/training"


def on_terminal(*words, **variables):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
    with subprocess.Popen([BIN / "sdcwatch", *words], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                shown += piece
    return shown.decode()


def test_every_command_has_an_example_exit_statuses_and_json():
    found = list(commands())

    assert len(found) > 35
    for words, text, is_group in found:
        assert re.search(rf"Example: .*sdcwatch {' '.join(words)}", text), words
        assert is_group or ("--json" in text and "Exit status: " in text), words


def test_colour_reaches_only_a_terminal():
    assert "verdict: \x1b[1;31mcorrupt\x1b[0m" in on_terminal("analyze", SAMPLE)
    assert "\x1b" not in sdcwatch("analyze", SAMPLE, status=1, env={"TERM": "xterm"}).stdout
    assert "\x1b" not in on_terminal("analyze", SAMPLE, NO_COLOR="1")
    assert json.loads(on_terminal("analyze", SAMPLE, "--json"))["verdict"] == "corrupt"


def test_long_work_shows_progress_on_a_terminal_alone(fleet):
    fleet.train("bad", bad="gpu-3")
    fleet("ingest")
    fleet("retire", "gpu-3-card0")
    fleet.set({"tests.acceptance": ["sleep", "3"]})

    assert " s] testing gpu-3" in on_terminal("fleet", "test", "gpu-3", "--config", fleet.config)
    assert fleet.text("test", "gpu-3").stderr == ""


def test_an_option_before_its_command_is_met_with_the_commands():
    refusal = run(BIN / "sdcwatch", "incidents", "--ledger", "fleet.db", status=2).stderr

    assert "'--ledger' is not expected here, but one of: list, show, ticket" in refusal


ASK = {
    "bash": 'source <(sdcwatch completion bash); read -ra COMP_WORDS <<<"$LINE"; '
    "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _sdcwatch sdcwatch; printf '%s\\n' ${COMPREPLY[@]}",
    "zsh": "autoload compinit; compinit -uD; source <(sdcwatch completion zsh); words=(${=LINE}); "
    "CURRENT=$#words; compadd() { print -l -- ${(P)2} }; $_comps[sdcwatch]",
    "fish": 'sdcwatch completion fish | source; complete -C "$LINE"',
}


@pytest.mark.parametrize("shell", ASK)
def test_a_shell_completes_commands_options_and_choices(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    for line, expected in {
        "fleet re": {"release", "repair", "retire", "reset-breaker"},
        "control evidence --s": {"--stop"},
        "dump evidence --format c": {"csv"},
        "runbook st": {"straggler", "storm-guard"},
    }.items():
        env = {"PATH": f"{BIN}:{os.environ['PATH']}", "LINE": f"sdcwatch {line}"}
        env["HOME"] = str(tmp_path)
        assert set(run(shell, "-c", ASK[shell], env=env, cwd=tmp_path).stdout.split()) == expected
