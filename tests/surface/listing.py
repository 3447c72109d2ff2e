"""Holds what the manual shows of the product to a list, in this folder."""

import functools
import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def shown():
    """The code in the manual, and the examples that it points to."""
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.parent.name != "internals")
    code = re.findall(r"^```.*?^```|`[^`\n]+`", text, re.S | re.M)
    examples = [path for path in (ROOT / "examples").rglob("*.[chp]*") if path.suffix != ".pyc"]
    return "\n".join(code + [path.read_text() for path in examples])


@functools.cache
def is_shown(name):
    """The manual may leave out the prefix of a variable or a metric, or give an option's field."""
    short = re.sub("^(sdcwatch_(fleet_)?|--)", "", name.lower()).replace("-", "_")
    forms = "|".join(map(re.escape, {name, short}))
    return re.search(rf"(?<!\w)({forms})(?!\w)", shown()) is not None


def is_in_the_manual(line):
    """Whether the manual shows every name in the line's subject, which ends at its signature."""
    if line.startswith("#include"):
        return is_shown(line.partition("<sdcwatch/")[2].removesuffix(">"))
    subject = re.split(r"\(|: |=| is a ", line)[0]
    subject = re.sub(
        r"^(class|struct|enum|namespace|metric|setting|variable|fault|.* has) ", "", subject
    )
    subject = re.sub(
        r"(::[A-Z]\w+)::k[A-Z]\w*$", r"\1", subject
    )  # An enumerator goes with its type.
    return all(map(is_shown, re.findall(r"[-\w]+", subject)))


def assert_as_listed(name, lines):
    """What is listed must exist, and what the manual shows must be listed.

    UPDATE_SURFACE=1 adds to the list. The rest of `lines` may change freely.
    """
    path = Path(__file__).with_name(f"{name}.txt")
    listed = path.read_text().splitlines()
    assert [line for line in listed if line not in lines] == []
    new = [line for line in dict.fromkeys(lines) if line not in listed and is_in_the_manual(line)]
    if os.environ.get("UPDATE_SURFACE") == "1":
        path.write_text("".join(f"{line}\n" for line in sorted(listed + new)))
    else:
        assert new == []
