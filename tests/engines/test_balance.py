from hypothesis import given
from hypothesis import strategies as st
from vlm_grpo.rollout.balance import Load, assign


def tokens_by_rank(loads, assigned, ranks):
    totals = [0] * ranks
    for load, owners in zip(loads, assigned, strict=True):
        for rank in set(owners):
            totals[rank] += load.prompt + sum(
                n for n, r in zip(load.completions, owners, strict=True) if r == rank
            )
    return totals


def test_groups_of_similar_size_stay_where_they_were_sampled():
    loads = [Load(100 + index, [10] * 4, [index % 2]) for index in range(4)]
    assert assign(loads, 2) == [[0] * 4, [1] * 4, [0] * 4, [1] * 4]


def test_long_groups_of_one_rank_are_divided_between_ranks():
    loads = [Load(10, [500 if index % 2 else 5] * 4, [index % 2]) for index in range(4)]
    assert tokens_by_rank(loads, assign(loads, 2), 2) == [2070, 2010]


def test_with_more_ranks_than_groups_each_rank_takes_part_of_one():
    first, second = assign([Load(100, [10] * 8, [index]) for index in range(2)], 8)
    assert len(set(first)) == len(set(second)) == 4 and not set(first) & set(second)


def test_a_group_that_is_split_stays_in_part_with_its_rank():
    assigned = assign([Load(100, [10 + index] * 8, [4 + index]) for index in range(4)], 8)
    assert [ranks.count(4 + index) for index, ranks in enumerate(assigned)] == [4] * 4


@given(st.integers(1, 8), st.lists(st.tuples(st.integers(1, 900), st.lists(st.integers(1, 300), min_size=1))))
def test_every_completion_has_a_rank_and_none_carries_much_more_than_its_share(ranks, sizes):
    loads = [Load(prompt, lengths, [index % ranks]) for index, (prompt, lengths) in enumerate(sizes)]
    assigned = assign(loads, ranks)
    assert [len(owners) for owners in assigned] == [len(load.completions) for load in loads]
    assert sum(len(set(owners)) > 1 for owners in assigned) <= len(loads) % ranks
    largest = max((load.tokens for load in loads), default=0)
    assert max(tokens_by_rank(loads, assigned, ranks)) <= 1.1 * sum(one.tokens for one in loads) / ranks + largest
