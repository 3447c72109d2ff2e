"""Counts the SASS instructions that the scan kernel spends on a tile, for each type and parts.

Usage: hot_loop.py BINARY [--table]. Needs cuobjdump and nvdisasm on the PATH.

The kernel has one loop over tiles, with branches for alignment, parts and types. For each case,
this finds the shortest way round that loop which does all the work of a whole, finite tile, and
counts every instruction on it, predicated or not. It fails if the kernel spills, or if a case that
jobs use takes more instructions than an H100 can issue while it reads the tile.
"""

import argparse
import functools
import heapq
import re
import subprocess
import sys
from dataclasses import dataclass

LANE_BYTES = 128  # What one thread reads in a round.
H100_SLOTS_PER_BYTE = 10  # 132 SMs of 128 lanes at 1.98 GHz, over 3.35 TB/s.
BF16_LIMIT = 12.5  # Instructions per element, with every part on.

WIDEN_HALF = r"HADD2\.F32"
OFF_THE_ROUND = r"BAR\.|REDUX\.OR|^@.*LDG\.E\.128|LDG\.E\.CONSTANT"  # Finishing, and edge tiles.
BF16_MAX = r"HMNMX2?\.BF16"


@dataclass(frozen=True)
class Type:
    """`marks` are instructions that tell its code from the other types', and their least counts."""

    elements: int
    marks: dict[str, int]
    lacks: str = "^$"
    fma: str = "FFMA"


TYPES = {
    "fp32": Type(32, {r"FMNMX3?\.NAN": 16}),
    "bf16": Type(64, {r"H(FMA|MUL)2\S*\.BF16": 64}),
    "fp16": Type(64, {WIDEN_HALF: 64}),
    "e4m3": Type(128, {WIDEN_HALF: 128, BF16_MAX: 32}),
    "e5m2": Type(128, {WIDEN_HALF: 128}, lacks=BF16_MAX),
    "fp64": Type(16, {}, lacks="FFMA", fma="DFMA"),
}
PARTS = ["digest", "moments", "digest+moments", "histogram", "sketch", "digest+sketch", "all"]

Listing = tuple[str, ...]


def cuobjdump(*arguments: str) -> str:
    return subprocess.run(
        ["cuobjdump", *arguments], check=True, capture_output=True, text=True
    ).stdout


def scan_kernels(binary: str) -> dict[str, Listing]:
    """The scan kernel's instructions for each architecture. Instruction i is at address 16 i."""
    kernels: dict[str, Listing] = {}
    for part in cuobjdump("-sass", binary).split("code for ")[1:]:
        for function in part.split("Function : ")[1:]:
            if "scan_kernel" in function.split()[0]:
                code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", function)
                kernels[part.split()[0]] = tuple(code)
    return kernels


def successors(code: Listing, at: int) -> list[int]:
    text = code[at]
    conditional = text.startswith("@") or bool(re.search(r"BRA\S* [!~]?U?[PR][\dZ]", text))
    following = [at + 1] if at + 1 < len(code) else []
    if re.search(r"\bBRX", text):
        # The table of targets is not in the listing. Any block that nothing falls into may be one.
        return [i + 1 for i in range(at, len(code) - 1) if code[i].startswith("BRA 0x")]
    if target := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
        return [int(target[1], 16) // 16, *(following if conditional else [])]
    return [] if re.search(r"\b(EXIT|RET)", text) and not conditional else following


def work_of(kind: Type, parts: str) -> dict[str, int]:
    """What one round must contain, at least."""
    digest, sketch, histogram = (
        part in parts or parts == "all" for part in ("digest", "sketch", "histogram")
    )
    work = {r"^LDG\.E\.128": 8}
    if digest or sketch:
        work[r"SHFL\.IDX"] = 2  # The tile's keys.
    if digest:
        work[r"IMAD\.WIDE\.U32"] = 32
    if histogram:
        work["ATOMS"] = kind.elements
    if parts != "digest":
        work |= kind.marks
        work[kind.fma] = 2 * kind.elements
    if sketch:
        work[r"STS\.64"] = 8  # Its entries.
    return work


@functools.cache
def matches(code: Listing, pattern: str) -> list[bool]:
    search = re.compile(pattern).search
    return [bool(search(text)) for text in code]


def shortest_round(code: Listing, kind: Type, parts: str) -> list[str]:
    work = work_of(kind, parts)
    goal = tuple(work.values())
    hits = [matches(code, pattern) for pattern in work]
    barred = matches(code, f"{kind.lacks}|{OFF_THE_ROUND}")
    # A whole tile's loads are the only ones that come in a row, with no branch between them.
    loads = [at for at, hit in enumerate(hits[0]) if hit]
    start = next(
        first
        for first, last in zip(loads, loads[7:], strict=False)
        if not any("BRA" in text for text in code[first:last])
    )

    @functools.cache
    def stretch(at: int) -> tuple[list[str], list[int], list[int]]:
        """The instructions up to the next choice, their hits, and where that may lead."""
        places = [at]
        while (after := successors(code, places[-1])) == [places[-1] + 1] and after != [start]:
            places += after
        found = [sum(hit[place] for place in places) for hit in hits]
        if any(barred[place] for place in places):
            after = []
        return [code[place] for place in places], found, after

    seen = set()
    queue: list[tuple[int, int, tuple[int, ...], list[str]]] = [(0, start, (0,) * len(goal), [])]
    while queue:
        length, at, counts, path = heapq.heappop(queue)
        if at == start and counts == goal:
            return path
        if (at, counts) in seen or (at == start and length > 0):
            continue
        seen.add((at, counts))
        instructions, found, after = stretch(at)
        counts = tuple(min(c + f, g) for c, f, g in zip(counts, found, goal, strict=True))
        path = path + instructions
        for following in after:
            heapq.heappush(queue, (len(path), following, counts, path))
    raise SystemExit(f"the kernel has no loop with all the work of {parts}: {work}")


def report(architecture: str, code: Listing, table: bool) -> bool:
    """Prints one line, and the table if it is wanted. True if all limits are kept."""
    each = {
        (name, parts): len(shortest_round(code, kind, parts)) / kind.elements
        for name, kind in TYPES.items()
        for parts in PARTS
    }
    per_byte = {
        (name, parts): count * TYPES[name].elements / LANE_BYTES
        for (name, parts), count in each.items()
        # GPUs before sm_89 have no fp8, and take several instructions to convert e4m3.
        if parts != "all" and (architecture, name) != ("sm_80", "e4m3")
    }
    worst = max(per_byte, key=per_byte.__getitem__)
    spills = sum(matches(code, r"\b(LDL|STL)"))
    print(
        f"{architecture}: {each['bf16', 'all']:.1f} instructions per bf16 element with every part;"
        f" at most {per_byte[worst]:.1f} per byte with a job's parts ({' '.join(worst)});"
        f" {spills} local-memory instructions among the kernel's {len(code)}"
    )
    if table:
        print("  per element" + "".join(f"{parts:>16}" for parts in [*PARTS, "H100 slots"]))
        for name, kind in TYPES.items():
            slots = H100_SLOTS_PER_BYTE * LANE_BYTES / kind.elements
            row = [*(each[name, parts] for parts in PARTS), slots]
            print(f"  {name:<11}" + "".join(f"{count:16.1f}" for count in row))
    fits = per_byte[worst] < H100_SLOTS_PER_BYTE
    return fits and each["bf16", "all"] < BF16_LIMIT and spills == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--table", action="store_true", help="print every type and parts")
    arguments = parser.parse_args()
    kernels = scan_kernels(arguments.binary)
    kept = [report(architecture, code, arguments.table) for architecture, code in kernels.items()]
    return 0 if kept and all(kept) else 1


if __name__ == "__main__":
    sys.exit(main())
