"""Load balancing: decides which rank runs the learner's passes for which replies."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

# A rank that takes over a group must load and encode the group's images. To avoid that cost, a rank may exceed its
# fair share of tokens by this factor.
_TOLERANCE = 1.1


@dataclass(frozen=True)
class Load:
    prompt: int  # its number of tokens
    completions: Sequence[int]  # the number of tokens of each reply
    holders: Collection[int]  # the ranks that already have the group's tensors

    @property
    def tokens(self) -> int:
        return self.prompt + sum(self.completions)


def assign(loads: Sequence[Load], ranks: int) -> list[list[int]]:
    """Returns, for each group, the rank of each reply.

    Groups are not split, except for the remainder when their number is not a multiple of `ranks`.
    """
    totals, fair_share = [0] * ranks, sum(load.tokens for load in loads) / ranks
    assigned: list[list[int]] = [[] for _ in loads]
    order = sorted(range(len(loads)), key=lambda index: -loads[index].tokens)
    num_unsplit = len(order) - len(order) % ranks
    for index in order[:num_unsplit]:
        load = loads[index]
        rank = min(load.holders, key=totals.__getitem__)
        if totals[rank] > min(totals) and totals[rank] + load.tokens > fair_share * _TOLERANCE:
            rank = totals.index(min(totals))
        totals[rank] += load.tokens
        assigned[index] = [rank] * len(load.completions)
    least_loaded_first, rest = sorted(range(ranks), key=totals.__getitem__), order[num_unsplit:]
    for position, index in enumerate(rest):
        assigned[index] = _split(loads[index], least_loaded_first[position :: len(rest)], totals)
    return assigned


def _split(load: Load, ranks: Sequence[int], totals: list[int]) -> list[int]:
    """Splits one group over `ranks`. Every rank that gets a reply must also process the prompt's tokens."""
    chosen: dict[int, int] = {}
    for number in sorted(range(len(load.completions)), key=lambda number: -load.completions[number]):
        after = {rank: totals[rank] + (rank not in chosen.values()) * load.prompt for rank in ranks}
        rank = chosen[number] = min(ranks, key=after.__getitem__)
        totals[rank] = after[rank] + load.completions[number]
    return [chosen[number] for number in range(len(chosen))]
