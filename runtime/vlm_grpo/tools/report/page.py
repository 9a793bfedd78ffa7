"""Builds the page about one run."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.tools.diagnostics.verdict import Diagnosis
from vlm_grpo.tools.report import charts
from vlm_grpo.tools.report.figures import figures_of
from vlm_grpo.tools.report.frames import Frames
from vlm_grpo.tools.report.gallery import Gallery, Sheet, evenly_spaced, step_of_file
from vlm_grpo.tools.report.rendering import write_page
from vlm_grpo.tools.report.settings import non_default_settings
from vlm_grpo.tools.report.thumbnails import ThumbnailLoader
from vlm_grpo.training.health.history import History

_STEPS_SHOWN = 3
_STEP_FILE = re.compile(r"step-\d+\.jsonl")


@dataclass(frozen=True)
class ReportOptions:
    steps: Sequence[int] = ()  # the steps whose groups are shown
    groups: int = 4
    base_dir: Path | None = None
    reply_box_frame: str | None = None


def write_report(history: History, diagnosis: Diagnosis, path: Path, options: ReportOptions) -> list[Finding]:
    """Returns a finding for each problem that left the page incomplete."""
    problems: list[Finding] = []
    sheets = _sheets(history, diagnosis, options, problems)
    write_page(
        "page.html",
        path,
        name=history.settings.get("run_name") or history.path.resolve().name,
        history=history,
        diagnosis=diagnosis,
        findings=diagnosis.findings + problems,
        figures=figures_of(history),
        reward_charts=charts.reward_charts(history),
        health_charts=charts.health_charts(history),
        sheets=sheets,
        settings=non_default_settings(history.settings),
    )
    return problems


def _sheets(
    history: History, diagnosis: Diagnosis, options: ReportOptions, problems: list[Finding]
) -> list[Sheet]:
    held_out, rollouts = (_step_files(history.path / name) for name in ("validation", "rollouts"))
    chosen = _chosen_files(rollouts, options.steps, diagnosis)
    if not options.groups or not (held_out or chosen):
        return []
    base = options.base_dir or _launch_folder(history)
    settings = history.settings | ({"reply_box_frame": options.reply_box_frame} if options.reply_box_frame else {})
    with closing(ThumbnailLoader(settings, base, problems)) as images:
        gallery = Gallery(images, Frames(history.path, settings, base), options.groups, problems)
        sheets = [gallery.before_and_after(held_out[0], held_out[-1])] if held_out else []
        return [sheet for sheet in sheets + [gallery.of_step(path) for path in chosen] if sheet and sheet.cards]


def _step_files(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*") if _STEP_FILE.fullmatch(path.name)), key=step_of_file)


def _chosen_files(files: list[Path], steps: Sequence[int], diagnosis: Diagnosis) -> list[Path]:
    """The files to show, latest first.

    If `steps` is empty, these are the first, middle and last steps, and any step that a finding points to.
    """
    saved = [step_of_file(path) for path in files]
    for step in (step for step in steps if step not in saved):
        nearest = f"The nearest is {min(saved, key=lambda one: abs(one - step))}." if saved else "Drop --steps."
        raise InputError("bad-value", f"The run saved no groups at step {step}.", nearest)
    named = {finding.file for finding in diagnosis.findings}
    wanted = steps or [
        *evenly_spaced(saved, _STEPS_SHOWN),
        *(step_of_file(path) for path in files if str(path) in named),
    ]
    return [path for path in reversed(files) if step_of_file(path) in wanted]


def _launch_folder(history: History) -> Path:
    """The folder in which the run was started. It can be inferred only if output_dir is a relative path."""
    output, here = Path(str(history.settings.get("output_dir") or ".")), history.path.resolve()
    if output.parts and not output.is_absolute() and here.parts[-len(output.parts) :] == output.parts:
        return here.parents[len(output.parts) - 1]
    return Path()
