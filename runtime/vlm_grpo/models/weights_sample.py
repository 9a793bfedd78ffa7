from torch import Tensor

_VALUES = 256


def sample_of(weight: Tensor) -> Tensor:
    """A few values from all over a weight: enough to tell two weights apart, or to detect a change."""
    # An odd stride also varies the column.
    return weight.detach().flatten()[:: max(1, weight.numel() // _VALUES) | 1]
