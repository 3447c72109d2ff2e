"""What the manual promises to programs and scripts. tests/python has the package's part."""

import re
import shutil
from pathlib import Path

import pytest
from clang.cindex import AccessSpecifier, Index, TranslationUnit
from clang.cindex import CursorKind as Kind
from conftest import ROOT, run
from listing import assert_as_listed, is_shown
from usage import commands

SCOPES = (Kind.NAMESPACE, Kind.CLASS_DECL, Kind.STRUCT_DECL, Kind.ENUM_DECL)
CALLS = (Kind.FUNCTION_DECL, Kind.CXX_METHOD, Kind.CONSTRUCTOR, Kind.FUNCTION_TEMPLATE)


def signature(call):
    parameters = [
        each.type.spelling + (" =" if any(t.spelling == "=" for t in each.get_tokens()) else "")
        for each in call.get_children()
        if each.kind == Kind.PARM_DECL
    ]
    text = f"({', '.join(parameters)}){call.type.spelling.rpartition(')')[2]}"
    return text if call.kind == Kind.CONSTRUCTOR else f"{text} -> {call.result_type.spelling}"


def declarations(scope, prefix):
    last_field = "none"
    for each in scope.get_children():
        name = f"{prefix}::{each.spelling}"
        is_hidden = each.kind == Kind.NAMESPACE and each.spelling == "detail"
        if is_hidden or each.access_specifier not in (
            AccessSpecifier.PUBLIC,
            AccessSpecifier.INVALID,
        ):
            continue
        if each.kind in SCOPES and each.is_definition():
            yield f"{each.kind.name.removesuffix('_DECL').lower()} {name}"
            yield from declarations(each, name)
        elif each.kind in CALLS and not each.is_deleted_method():
            if "detail::" not in (text := signature(each)):
                yield name + text
        elif each.kind == Kind.FIELD_DECL:  # Designated initialisers depend on their order.
            yield f"{name}: {each.type.spelling}, after {last_field}"
            last_field = each.spelling if is_shown(each.spelling) else last_field
        elif each.kind in (Kind.ENUM_CONSTANT_DECL, Kind.VAR_DECL, Kind.TYPE_ALIAS_DECL):
            yield name
        elif each.kind == Kind.CXX_BASE_SPECIFIER:
            yield f"{prefix} is a {each.type.spelling}"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs CUDA's headers")
def test_the_headers_declare_what_is_listed():
    include = ROOT / "include"
    headers = sorted(str(path.relative_to(include)) for path in include.rglob("*.*"))
    headers = [name for name in headers if not re.search("/(detail|evidence|ring)/", name)]
    cuda = Path(shutil.which("nvcc")).resolve().parents[1] / "include"
    own = run("c++", "-print-file-name=include").stdout.strip()
    # Read as C++ and without the bodies, only what lies in `detail` fails to parse.
    flags = ["-std=c++20", "-ferror-limit=0", "-include", "cuda_runtime.h"]
    flags += [f"-I{path}" for path in (include, ROOT / "kernels", cuda, cuda / "cccl")]
    unit = Index.create().parse(
        "all.cpp",
        [*flags, "-idirafter", own],
        [("all.cpp", "".join(f"#include <{name}>\n" for name in headers))],
        TranslationUnit.PARSE_SKIP_FUNCTION_BODIES,
    )

    lines = [f"#include <{name}>" for name in headers]
    for each in unit.cursor.get_children():
        if each.kind == Kind.NAMESPACE and each.spelling == "sdcwatch":
            lines += declarations(each, "sdcwatch")
    assert_as_listed("cpp", sorted(lines))


def settings(fleet, section=""):
    """The refusal of an unknown one lists those of its section."""
    fleet.config.write_text(f"{section}unknown = 1\n")
    refusal = fleet.text("status", status=2).stderr
    return re.search("known here are (.*)", refusal)[1].split(", ")


def test_the_program_offers_what_is_listed(fleet):
    lines = []
    for words, text, _ in commands():
        command = " ".join(("sdcwatch", *words))
        names = re.findall(r"^  (-[-\w,]+)", text, re.M)
        lines += [command, *(f"{command} {name}" for each in names for name in each.split(","))]
    fleet.use_hook()
    service = fleet.serve()
    service.awaits(leader=1)
    lines += [f"metric {name}" for name in re.findall(r"# TYPE (\S+)", service.page())]
    for name in settings(fleet):
        is_section = name not in ("format", "ledger", "evidence")
        keys = [f"{name}.{key}" for key in settings(fleet, f"{name}.")] if is_section else [name]
        lines += [f"setting {key}" for key in keys]
    for folder in ("include", "tools", "bindings/preload"):
        for path in filter(Path.is_file, (ROOT / folder).rglob("*")):
            lines += [f"variable {n}" for n in re.findall(r'"(SDCWATCH_\w+)"', path.read_text())]

    assert_as_listed("program", sorted(lines))
