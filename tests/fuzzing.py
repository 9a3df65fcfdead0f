"""Which programs a seeded fuzzer tries. `tools/fuzz` sets the variables."""

import os


def seeds(variable, count):
    """From FUZZ_SEED on, as many as the variable says, or else `count`."""
    first = int(os.environ.get("FUZZ_SEED", 0))
    return range(first, first + int(os.environ.get(variable, count)))
