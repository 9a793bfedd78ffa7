"""How long torch's CPU threads wait for each other before they sleep."""

import os

# GNU OpenMP's default is 300,000 rounds, some milliseconds. Beside another busy process, a thread spends
# them on the very core that the thread it waits for needs, at each of a step's thousands of operations.
_SPIN_COUNT = "1000"


def limit_spin_waiting() -> None:
    """OpenMP reads this when torch is first imported, in this process and in those that it starts."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
