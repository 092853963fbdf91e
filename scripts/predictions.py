"""Judges a run of `braid bench --predict --json -`, which it reads from standard input.

It prints each call's predicted time over its measured one, and fails if any is off by more than the limit.
"""

import json
import sys

LIMIT = 0.2


def main() -> int:
    rows = json.load(sys.stdin)["rows"]
    passed = bool(rows)
    for row in rows:
        measured = row["results"][0]["time_us"]
        ratio = row["predicted_us"] / measured
        is_good = abs(ratio - 1) <= LIMIT
        passed &= is_good
        print(f"{row['collective']:15}{measured:12.1f} us, predicted {ratio:.2f} of that{'' if is_good else '  OFF'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
