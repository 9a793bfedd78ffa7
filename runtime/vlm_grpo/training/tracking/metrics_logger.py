"""Everything that a run records as it goes: logs, held-out replies, printed lines and trackers."""

from collections import deque
from statistics import fmean

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import excerpt
from vlm_grpo.models.group import Group
from vlm_grpo.rollout import metrics as log
from vlm_grpo.rollout.owners import Owners
from vlm_grpo.rollout.records import write_groups
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.tracking.trackers import Trackers


def _reply_lines(group: Group) -> list[str]:
    return [f"  {completion.score.total:.3f}  {completion.text!r}" for completion in group.completions]


class MetricsLogger:
    """`writes` is True only on the main rank. The other ranks write and print nothing."""

    def __init__(
        self, settings: Settings, folder: RunFolder, total_steps: int, console: Console, writes: bool
    ) -> None:
        self._writes = writes
        self._settings, self._folder, self._total_steps, self._console = settings, folder, total_steps, console
        self._recent_seconds: deque[float] = deque(maxlen=20)
        name = settings.run_name or folder.path.resolve().name
        self._trackers = Trackers(
            settings.report_to if writes else [],
            folder.path,
            settings.project_name,
            name,
            settings.model_dump(),
            console.report,
        )
        self.validation: list[log.Metrics] = []

    def step(self, metrics: log.Metrics, groups: list[Group], owners: Owners) -> None:
        """All ranks call this together, because any of them may own the group whose replies are printed."""
        settings, step = self._settings, int(metrics["step"])
        is_printed, shown = step % settings.logging_steps == 0, []
        if is_printed and settings.log_completions:
            (shown,) = owners.by_group(groups[:1], _reply_lines)
        if not self._writes:
            return
        log.append_metrics(self._folder.metrics, metrics)
        self._trackers.log(metrics, step)
        self._recent_seconds.append(metrics["time/step"])
        if is_printed:
            self._console.say(log.step_line(metrics, self._total_steps, fmean(self._recent_seconds)))
            for line in shown:
                self._console.say(line)

    def held_out(self, metrics: log.Metrics, groups: list[Group]) -> None:
        step = int(metrics["step"])
        self.validation.append(metrics)
        if not self._writes:
            return
        # val_only must not change the validation log of a run that has trained.
        if not (self._settings.val_only and self._folder.metrics.exists()):
            log.append_metrics(self._folder.validation, metrics)
        self._trackers.log({f"val/{name}": value for name, value in metrics.items() if name != "step"}, step)
        if self._settings.val_only:
            write_groups(self._folder.val_only_file(), groups)
        elif self._settings.save_rollouts_steps:
            write_groups(self._folder.rollout_file(step, held_out=True), groups)
        self._console.say(f"Held out, after {step} steps: {log.rewards_summary(metrics)}")
        for group in groups[: self._settings.val_generations_to_log]:
            reply, answer = group.completions[0], group.prompt.example.answer
            self._console.say(f"  {reply.score.total:.3f}  {excerpt(reply.text, 400)} for {excerpt(answer)}")

    def close(self) -> None:
        self._trackers.close()
