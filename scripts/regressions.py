"""Judges a run of `braid bench --vs AN_EARLIER_RELEASE --json -`, which it reads from standard input.

It prints each collective's time over the release's, and fails if the geometric mean or any one point is past its limit.
The mean of all small calls has that limit too.
"""

import json
import statistics
import sys

MEAN_LIMIT = 1.03
POINT_LIMIT = 1.08
SMALL_BYTES = 64 << 10


def main() -> int:
    series: dict[tuple[str, str], list[tuple[float, int]]] = {}
    for row in json.load(sys.stdin)["rows"]:
        series.setdefault((row["collective"], row["launch"]), []).append((1 / row["ratio"], row["bytes"]))
    passed = bool(series)
    for (collective, launch), points in series.items():
        mean = statistics.geometric_mean(ratio for ratio, _ in points)
        worst, worst_bytes = max(points)
        slow = [f"{ratio:.3f} at {size} B" for ratio, size in points if ratio > POINT_LIMIT]
        is_good = mean <= MEAN_LIMIT and not slow
        passed &= is_good
        verdict = "" if is_good else f"  SLOWER {', '.join(slow)}"
        print(f"{collective:15}{launch:6} mean {mean:.3f}, worst {worst:.3f} at {worst_bytes} B{verdict}")
    small = statistics.geometric_mean(ratio for each in series.values() for ratio, size in each if size <= SMALL_BYTES)
    print(f"all calls up to {SMALL_BYTES} B: mean {small:.3f}{'  SLOWER' * (small > MEAN_LIMIT)}")
    return 0 if passed and small <= MEAN_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
