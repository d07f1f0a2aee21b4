"""How many of `watch`'s sound scripts `compare` passes, and why it cannot compare the others.

Each runs on its first backend. A reason is checked against a run without `compare`.
"""

import sys
from collections import Counter

import pytest

from tests.comparing.sound import outcome
from tests.watching.sound import CASES

if __name__ == "__main__":
    counts = Counter()
    for script in CASES:
        if script.__name__ in sys.argv[1:] or not sys.argv[1:]:
            try:
                found = detail = outcome(script)
            except (AssertionError, pytest.fail.Exception) as error:
                found, detail = "WRONG", f"WRONG: {error}"
            counts[found] += 1
            print(f"{script.__name__}: {detail}", flush=True)
    print(*(f"{count:3} of {counts.total()}: {found}" for found, count in counts.most_common()), sep="\n")
    sys.exit("WRONG" in counts)
