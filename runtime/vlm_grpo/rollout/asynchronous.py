"""A source that samples up to `max_staleness` rounds ahead of the round that is being trained on.

The rounds are used in the order of the data, and a step waits for all of its round. So no group is older than the
bound, and none has to be dropped for its age. Taking the groups that finish first would favour short replies.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import Any, cast

from vlm_grpo.core.stopwatch import Metrics, Stopwatch
from vlm_grpo.models.group import Group, completions_of
from vlm_grpo.rollout.owners import Owners
from vlm_grpo.rollout.queue import RolloutQueue
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.skipping import SkipTable
from vlm_grpo.rollout.sources import Backlog, Rollout, SampledRollouts, forget_training_values
from vlm_grpo.rollout.worker import RolloutTask


@dataclass(frozen=True)
class _Round:
    number: int
    rows: list[int]
    position: int  # of the skip table, after these rows


@dataclass(frozen=True, kw_only=True)
class AsynchronousRollouts(SampledRollouts):
    queue: RolloutQueue  # the local worker of `worker`
    owners: Owners
    total_steps: int
    _rounds: dict[int, _Round] = field(default_factory=dict)
    _too_old: list[Group] = field(default_factory=list)

    def collect(self, step: int, rounds_so_far: int, table: SkipTable, clock: Stopwatch) -> Rollout:
        for number in [number for number in self._rounds if number < rounds_so_far]:
            del self._rounds[number]
        self.queue.keep_only([task for task in self.queue.tasks if _round_of(task) >= rounds_so_far])
        with clock.part("learner_idle"):
            rollout = super().collect(step, rounds_so_far, table, clock)
        return replace(rollout, metrics=rollout.metrics | self._metrics(step, rollout))

    def backlog(self, rounds_so_far: int) -> Backlog:
        rounds = [one for number, one in self._rounds.items() if number >= rounds_so_far]
        finished = self.queue.finished().items()
        groups = {
            one.number: [group for task, group in finished if _round_of(task) == one.number] for one in rounds
        }
        return Backlog(list(map(asdict, rounds)), groups)

    def restore(
        self, step: int, rounds: Sequence[dict[str, Any]], read: Callable[[int, Collection[int]], list[Group]]
    ) -> None:
        """`read` returns the saved groups of a round that have one of these rows. Any others are sampled again."""
        for index, saved in enumerate(_Round(**fields) for fields in rounds):
            self._rounds[saved.number] = saved
            tasks = {task.row: task for task in self._shared.own(self._tasks(saved.rows, saved.number))}
            groups = read(saved.number, tasks.keys())
            forget_training_values(groups)
            # The bound may have been lowered.
            oldest, kept = step + index - self.config.max_staleness, {}
            for group in groups:
                if min(one.policy_version for one in group.completions) >= oldest:
                    kept[tasks[cast(int, group.row)]] = group
                else:
                    self._too_old.append(group)
            self.queue.add_finished(kept)

    @property
    def _shared(self) -> DistributedRolloutWorker:
        return cast(DistributedRolloutWorker, self.worker)

    def _next_round(
        self, step: int, number: int, first_slot: int, table: SkipTable, clock: Stopwatch
    ) -> tuple[list[Group], SkipTable]:
        """Every step uses at least one round, so a round that starts now is used within `max_staleness` steps."""
        for later in range(number, number + 1 + min(self.config.max_staleness, self.total_steps - 1 - step)):
            if later not in self._rounds:
                position = self._rounds[later - 1].position if later > number else table.position
                rows, after = self._rows_of(later, replace(table, position=position))
                self._rounds[later] = _Round(later, rows, after.position)
            tasks = self._usable(self._tasks(self._rounds[later].rows, later))
            self.queue.start(self._shared.own(tasks), step, self._shared.own_seed(self._reward_seed(later)))
        current = self._rounds[number]
        groups = self._round(self._tasks(current.rows, number), step, number, clock)
        return groups, replace(table, position=current.position)

    def _metrics(self, step: int, rollout: Rollout) -> Metrics:
        replies = completions_of(self.owners.own(rollout.groups))
        (oldest,) = self.owners.mesh.world.reduce(
            [max((step - c.policy_version for c in replies), default=0)], "max"
        )
        if oldest > self.config.max_staleness:
            raise AssertionError(f"A token of step {step + 1} is {oldest:g} steps old.")
        dropped = [*self._too_old, *self.owners.own(rollout.dropped)]
        self._too_old.clear()
        tokens, versions, spanning, idle, dropped_groups, dropped_replies, dropped_tokens = self.owners.sums(
            sum(one.summary.sampled for one in replies),
            sum(sum(compress(one.token_versions or (), one.loss_mask)) for one in replies),
            sum(len(set(one.token_versions or ())) > 1 for one in replies),
            self.queue.idle.take(),
            len(dropped),
            len(completions_of(dropped)),
            sum(one.summary.sampled for one in completions_of(dropped)),
        )
        return {
            "staleness/mean": step - versions / tokens,
            "staleness/max": oldest,
            "staleness/partial_share": spanning / len(completions_of(rollout.groups)),
            "time/sampler_idle": idle / self.owners.mesh.data_size,
            "dropped/groups": dropped_groups,
            **({"dropped/completion_length": dropped_tokens / dropped_replies} if dropped_replies else {}),
        }


def _round_of(task: RolloutTask) -> int:
    """A task's seed is the run's seed, the round and the slot."""
    assert task.seed
    return task.seed[1]
