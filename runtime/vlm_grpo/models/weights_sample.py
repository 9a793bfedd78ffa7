from torch import Tensor

_VALUES = 256


def sample_of(weight: Tensor) -> Tensor:
    """A few values from all over a weight: enough to tell two weights apart, or to detect a change."""
    return weight.detach().flatten()[:: sample_stride(weight)]


def sample_stride(weight: Tensor) -> int:
    """An odd stride also varies the column."""
    return max(1, weight.numel() // _VALUES) | 1
