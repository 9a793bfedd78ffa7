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
    rest = order[num_unsplit:]
    for index, team in zip(rest, _teams([loads[index] for index in rest], totals), strict=True):
        assigned[index] = _split(loads[index], team, totals)
    return assigned


def _teams(loads: Sequence[Load], totals: Sequence[int]) -> list[list[int]]:
    """Divides all ranks among these groups. A group gets a rank that holds it, so that fewer replies move."""
    free, teams = sorted(range(len(totals)), key=totals.__getitem__), []
    for load in loads:
        teams.append([rank for rank in load.holders if rank in free][:1])
        free = [rank for rank in free if rank not in teams[-1]]
    for rank in free if teams else ():
        min(teams, key=len).append(rank)
    return teams


def _split(load: Load, ranks: Sequence[int], totals: list[int]) -> list[int]:
    """Splits one group over `ranks`. Every rank that gets a reply must also process the prompt's tokens."""
    chosen: dict[int, int] = {}
    for number in sorted(range(len(load.completions)), key=lambda number: -load.completions[number]):
        after = {rank: totals[rank] + (rank not in chosen.values()) * load.prompt for rank in ranks}
        rank = chosen[number] = min(ranks, key=after.__getitem__)
        totals[rank] = after[rank] + load.completions[number]
    return [chosen[number] for number in range(len(chosen))]
