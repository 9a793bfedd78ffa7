from torch import Tensor

_VALUES = 256


def sample_of(weight: Tensor) -> Tensor:
    """A few values from all over a weight: enough to tell whether it is another, or has moved."""
    return weight.detach().flatten()[:: max(1, weight.numel() // _VALUES) | 1]  # odd, to cross the columns too
