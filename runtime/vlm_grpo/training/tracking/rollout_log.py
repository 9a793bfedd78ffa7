"""Saves the training rollouts. Each rank writes its own groups in the background."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import Finding
from vlm_grpo.core.interrupts import as_failure
from vlm_grpo.core.stopwatch import Metrics
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.compact import compacted, values_file
from vlm_grpo.rollout.owners import Owners
from vlm_grpo.rollout.records import group_record, lines_on_main, write_lines
from vlm_grpo.training.background import Background, is_shared
from vlm_grpo.training.checkpoints.run_folder import RunFolder, rollout_name


class RolloutLog:
    """All ranks call `step` and `finish` together."""

    def __init__(
        self, settings: Settings, folder: RunFolder, total_steps: int, owners: Owners, console: Console
    ) -> None:
        self._settings, self._folder, self._total_steps = settings, folder, total_steps
        self._owners, self._world, self._console = owners, owners.mesh.world, console
        self._background = Background("rollouts", self._world)

    def step(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        settings, step = self._settings, int(metrics["step"])
        every = 0 if settings.supervised else settings.save_rollouts_steps * settings.num_iterations
        self.finish()
        if settings.debug_rollout:
            folder = Path(settings.debug_rollout_dir or self._folder.path / "rollouts").expanduser()
            self._write_on_main(folder / rollout_name(step), groups, with_experts=True)
        elif metrics.get("update_skipped") or (every and (step - 1) % every == 0 and self._has_room(step)):
            path = self._folder.rollout_file(step)
            if self._is_shared:
                records = [group_record(group, with_experts=False) for group in self._owners.own(groups)]
                self._background.start(partial(self._write, path, records, [group.owner for group in groups]))
            else:
                self._bytes += self._write_on_main(path, groups, with_experts=False)

    def finish(self) -> None:
        if sizes := self._background.finish():
            self._bytes += sum(sizes)

    def close(self) -> None:
        self._background.close()

    @cached_property
    def _is_shared(self) -> bool:
        return is_shared(self._folder.path, self._world)

    @cached_property
    def _bytes(self) -> int:
        files = self._folder.path.glob("rollouts/step-*") if self._world.is_main else ()
        return int(self._world.broadcast(sum(path.stat().st_size for path in files)))

    def _has_room(self, step: int) -> bool:
        """The disk budget is divided evenly over the steps, so late steps are saved as often as early ones."""
        budget = self._settings.save_rollouts_gb * 1e9
        if not budget or self._bytes <= budget * (step - 1) / self._total_steps:
            return True
        message = "The replies of some steps are not saved, so that rollouts/ stays within its disk budget."
        self._console.report(
            Finding("note", "rollouts-thinned", message, "Raise --save_rollouts_gb to save more.")
        )
        return False

    def _write_on_main(self, path: Path, groups: Sequence[Group], with_experts: bool) -> int:
        """Writes format 1, which is one file. Returns its size."""
        lines = lines_on_main(groups, self._owners, with_experts)
        if self._world.is_main:
            write_lines(path, lines)
        return int(self._world.broadcast(self._world.is_main and path.stat().st_size))

    def _write(self, path: Path, records: list[dict[str, Any]], owners: list[int]) -> int:
        """Returns this rank's bytes. The main rank joins the ranks' lines, so a step has one file of lines."""
        rank = self._owners.mesh.data_rank
        parts = {other: path.with_name(f".{path.name}.{other}") for other in set(owners) - {0}}
        lines, values = compacted(records, rank)
        try:
            if records:
                write_atomically(values_file(path, rank), values)
            if rank in parts:
                write_atomically(parts[rank], lines)
            if self._background.results_on_main(None):
                with ExitStack() as stack:
                    by_rank = {
                        other: stack.enter_context(one.open(encoding="utf-8")) for other, one in parts.items()
                    }
                    sources = {0: iter(lines), **by_rank}
                    write_atomically(path, (next(sources[owner]) for owner in owners))
                for part in parts.values():
                    part.unlink()
        except OSError as error:  # only a Failure reaches the other ranks, which can then still save
            raise as_failure(error) or error from error
        return sum(len(line.encode()) for line in lines) + len(values) * bool(records)
