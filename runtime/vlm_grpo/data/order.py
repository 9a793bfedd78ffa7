"""Which rows each rollout uses. A pure function of the seed, so that resuming needs only a count."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def rows_of_rollout(rollout: int, num_rows: int, prompts: int, seed: int | None) -> list[int]:
    """Every epoch is a new shuffle, or without a seed the files' order. Its last incomplete batch is dropped."""
    epoch, batch = divmod(rollout, num_rows // prompts)
    order = np.arange(num_rows) if seed is None else _shuffle(num_rows, seed, epoch)
    return order[batch * prompts : (batch + 1) * prompts].tolist()


@lru_cache(maxsize=1)
def _shuffle(num_rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # Unlike Generator's, RandomState's streams are frozen across NumPy releases.
    return np.random.RandomState([seed, epoch]).permutation(num_rows)
