"""Read lines of CONTENDER, BYTES and MICROSECONDS, and print their medians as a Markdown table.

The last row is the fastest peer's time over that of the contender called allhands.
"""

import sys
from collections import defaultdict
from statistics import median


def size_name(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    samples: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for line in sys.stdin:
        name, size, time = line.split("\t")
        samples[name][int(size)].append(float(time))
    sizes = sorted(samples["allhands"])
    times = {name: [median(row[size]) for size in sizes] for name, row in samples.items()}
    peers = [row for name, row in times.items() if not name.startswith("allhands")]
    if not sizes or not peers:
        sys.exit("a contender printed no results")
    ratios = [min(theirs) / ours for ours, *theirs in zip(times["allhands"], *peers, strict=True)]
    print("| µs |", " | ".join(map(size_name, sizes)), "|")
    print("| --- |" + " --: |" * len(sizes))
    for name, row in [*times.items(), ("fastest peer over allhands", ratios)]:
        print(f"| {name} |", " | ".join(map(figure, row)), "|")


if __name__ == "__main__":
    main()
