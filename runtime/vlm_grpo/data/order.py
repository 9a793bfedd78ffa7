"""Which rows each rollout uses. The order depends only on the seed, so resuming needs only the rollout count."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def rows_of_rollout(rollout: int, num_rows: int, prompts: int, seed: int | None) -> list[int]:
    """Every epoch has a new shuffle. If `seed` is None, the rows keep their order in the files.

    The last batch of an epoch is dropped if it is incomplete.
    """
    epoch, batch = divmod(rollout, num_rows // prompts)
    order = np.arange(num_rows) if seed is None else _shuffle(num_rows, seed, epoch)
    return order[batch * prompts : (batch + 1) * prompts].tolist()


@lru_cache(maxsize=1)
def _shuffle(num_rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState produces the same numbers in every NumPy release. Generator does not guarantee that.
    return np.random.RandomState([seed, epoch]).permutation(num_rows)
