"""What a run trains on. That decides which of its metrics show whether it learns."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.training.health.history import Row, column, names_in


@dataclass(frozen=True)
class RunKind:
    """The metrics show the kind, so a metrics file is read correctly without its run's settings."""

    is_supervised: bool = False
    has_teacher: bool = False
    has_rewards: bool = True
    has_skipped_prompts: bool = False

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "RunKind":
        if rows and not any("reward" in row for row in rows):
            return cls(is_supervised=True, has_rewards=False)
        has_teacher = any("teacher_kl" in row for row in rows)
        has_rewards = any(column(rows, "reward")) or bool(set(names_in(rows, "rewards/")) - {"rewards/none"})
        return cls(False, has_teacher, has_rewards or not has_teacher, any(column(rows, "skipped_prompts")))

    @property
    def has_only_teacher(self) -> bool:
        return self.has_teacher and not self.has_rewards

    @property
    def has_comparable_rewards(self) -> bool:
        """Whether the training reward shows progress. If solved rows are skipped, it can fall as a run learns."""
        return self.has_rewards and not self.has_skipped_prompts

    @property
    def loss_name(self) -> str | None:
        """The metric that should fall, if there is one. The value of GRPO's loss shows nothing."""
        return "loss" if self.is_supervised else "teacher_kl" if self.has_teacher else None
