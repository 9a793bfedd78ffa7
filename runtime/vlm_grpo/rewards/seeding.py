import random
import sys


def seed_libraries(seed: int) -> None:
    """A user's code that draws random numbers then draws the same ones in a resumed run."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
