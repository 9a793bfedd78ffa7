"""Which rows each rollout uses. The order depends only on the seed, so resuming needs only the rollout count."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def rows_of_rollout(rollout: int, num_rows: int, prompts: int, seed: int | None) -> list[int]:
    """Every epoch has a new shuffle. If `seed` is None, the rows keep their order in the files.

    The last batch of an epoch is dropped if it is incomplete.
    """
    epoch, batch = divmod(rollout, num_rows // prompts)
    return [row_at(epoch * num_rows + batch * prompts + slot, num_rows, seed) for slot in range(prompts)]


def row_at(position: int, num_rows: int, seed: int | None) -> int:
    """The row at this position in the sequence of all epochs."""
    epoch, index = divmod(position, num_rows)
    return index if seed is None else int(_shuffle(num_rows, seed, epoch)[index])


@lru_cache(maxsize=1)
def _shuffle(num_rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState produces the same numbers in every NumPy release. Generator does not guarantee that.
    return np.random.RandomState([seed, epoch]).permutation(num_rows)
