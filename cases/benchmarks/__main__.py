"""Print the table of docs/performance.md: `python -m cases.benchmarks [area ...]`."""

import resource
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from cases.benchmarks.harness import Row

HEADER = (
    "| Job | First call | Warm | Peer | Peer's time | Ratio | Target | Note |\n"
    + "| --- " * 8
    + "|"
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def line(row: Row) -> str:
    ratio = "" if row.ratio is None else f"{float(f'{row.ratio:.3g}'):g}"
    target = ""
    if row.target is not None and row.ratio is not None:
        target = f"{row.target:g}" + ("" if row.ratio >= row.target else " **missed**")
    times = [duration(row.first), duration(row.warm), row.peer, duration(row.peer_time)]
    return "| " + " | ".join([row.job, *times, ratio, target, row.note]) + " |"


def run(area: str) -> None:
    print(f"\n### {area}\n\n{HEADER}", flush=True)
    for row in import_module(f"cases.benchmarks.bench_{area}").rows():
        print(line(row), flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\nPeak memory of the whole process, peers included: {peak:.2f} GB.", flush=True)


def main(areas: list[str]) -> int:
    if len(areas) == 1:
        run(areas[0])
        return 0
    found = sorted(
        path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
    )
    # A process for each area keeps first calls cold and peak memory separate.
    command = [sys.executable, "-m", "cases.benchmarks"]
    return max(subprocess.run([*command, area], check=False).returncode for area in areas or found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
