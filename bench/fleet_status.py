"""How long sdcwatch fleet takes on a ledger, such as one that bench_fleet_year has left.

python bench/fleet_status.py PROGRAM LEDGER
"""

import argparse
import json
import statistics
import subprocess
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("ledger")
    arguments = parser.parse_args()

    def fleet(*words: str) -> bytes:
        command = [arguments.program, "fleet", *words, "--ledger", arguments.ledger]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    nodes = json.loads(fleet("status", "--json"))["nodes"]
    print(f"{len(nodes)} nodes, {sum(node['gpu_count'] for node in nodes)} GPUs")
    for words in (["status"], ["status", "--json"], ["plan"], ["explain", nodes[0]["node_id"]]):
        seconds = []
        for _ in range(9):
            began = time.perf_counter()
            fleet(*words)
            seconds.append(time.perf_counter() - began)
        print(
            f"{' '.join(words)}: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f}"
        )


if __name__ == "__main__":
    main()
