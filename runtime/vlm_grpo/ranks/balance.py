"""Which rank runs which completions through the learner."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

# Moving a group costs the loading and encoding of its images, so a rank may exceed its fair share by this much.
_TOLERANCE = 1.1


@dataclass(frozen=True)
class Load:
    prompt: int  # tokens
    completions: Sequence[int]
    holders: Collection[int]  # the ranks that have its tensors

    @property
    def tokens(self) -> int:
        return self.prompt + sum(self.completions)


def assign(loads: Sequence[Load], ranks: int) -> list[list[int]]:
    """The rank of each group's completions. Only the groups that do not go round evenly are split."""
    totals, fair = [0] * ranks, sum(load.tokens for load in loads) / ranks
    assigned: list[list[int]] = [[] for _ in loads]
    order = sorted(range(len(loads)), key=lambda index: -loads[index].tokens)
    whole = len(order) - len(order) % ranks
    for index in order[:whole]:
        load = loads[index]
        rank = min(load.holders, key=totals.__getitem__)
        if totals[rank] > min(totals) and totals[rank] + load.tokens > fair * _TOLERANCE:
            rank = totals.index(min(totals))
        totals[rank] += load.tokens
        assigned[index] = [rank] * len(load.completions)
    idlest_first, rest = sorted(range(ranks), key=totals.__getitem__), order[whole:]
    for place, index in enumerate(rest):
        assigned[index] = _split(loads[index], idlest_first[place :: len(rest)], totals)
    return assigned


def _split(load: Load, ranks: Sequence[int], totals: list[int]) -> list[int]:
    """Every rank that takes a completion pays for the prompt."""
    chosen: dict[int, int] = {}
    for number in sorted(range(len(load.completions)), key=lambda number: -load.completions[number]):
        after = {rank: totals[rank] + (rank not in chosen.values()) * load.prompt for rank in ranks}
        rank = chosen[number] = min(ranks, key=after.__getitem__)
        totals[rank] = after[rank] + load.completions[number]
    return [chosen[number] for number in range(len(chosen))]
