"""Builds the page. The page has no script, and its content security policy forbids all network requests."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from vlm_grpo import __version__
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import Finding, InputError, printable
from vlm_grpo.tools.diagnostics.error_lines import without_keys
from vlm_grpo.tools.diagnostics.held_out import task_score_name
from vlm_grpo.tools.diagnostics.verdict import Diagnosis
from vlm_grpo.tools.report import charts
from vlm_grpo.tools.report.frames import Frames
from vlm_grpo.tools.report.gallery import Gallery, Sheet, evenly_spaced, step_of_file
from vlm_grpo.tools.report.thumbnails import ThumbnailLoader
from vlm_grpo.training.health.history import History, column, names_in
from vlm_grpo.training.health.reward_roles import PREFIX, roles_in
from vlm_grpo.training.health.trends import fall_of, fresh_rollouts, trend_of

_STEPS_SHOWN = 3
_STEP_FILE = re.compile(r"step-\d+\.jsonl")
_SECRET_NAME = re.compile(r"(?i)api_?key|secret|password|authorization|(?<![a-z])token$")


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
    page = _template().render(
        name=history.settings.get("run_name") or history.path.resolve().name,
        history=history,
        diagnosis=diagnosis,
        findings=diagnosis.findings + problems,
        figures=_figures(history),
        reward_charts=charts.reward_charts(history),
        health_charts=charts.health_charts(history),
        plot=charts,
        sheets=sheets,
        settings=_non_default_settings(history.settings),
        style=Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8")),
        version=__version__,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page)
    return problems


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vlm_grpo.tools.report", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")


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


def _figures(history: History) -> dict[str, str]:
    """The few numbers at the top. One step's reward is mostly noise, so each is a mean of several."""
    figures = {"Steps": f"{history.last_step:,}"}
    steps, roles = fresh_rollouts(history.steps), roles_in(history.steps, history.rule)
    task = roles.task if roles.is_settled and len(names_in(steps, PREFIX)) > 1 else []
    for name in dict.fromkeys([*task, "reward"]):
        title = "Reward" if name == "reward" else f"Reward: {name.removeprefix(PREFIX)}"
        if trend := trend_of(steps, name):
            note = "" if trend.direction or trend.is_constant else " (within noise)"
            figures[title] = f"{trend.start:.2f} → {trend.end:.2f}{note}"
            if (fall := fall_of(steps, name)) and fall.is_sure:
                figures[title] = f"{trend.start:.2f} → peak {fall.peak:.2f} → {fall.end:.2f}"
        elif values := column(steps, name):
            figures[f"{title}, mean of all steps"] = f"{sum(values) / len(values):.2f}"
    name = task_score_name(history) or "reward"
    if scores := column(history.held_out, name):
        rows = column(history.held_out[-1:], "accuracy_rows") or column(history.held_out[-1:], "rows")
        title = f"Held-out {name.replace(PREFIX, 'reward: ')}{f', {rows[0]:,.0f} rows' if rows else ''}"
        figures[title] = " → ".join(f"{score:.2f}" for score in evenly_spaced(scores, 2))
    if seconds := sum(column(history.steps, "time/step")):
        unit, size = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
        figures["Time in steps"] = f"{seconds / size:.1f} {unit}"
    return figures


def _non_default_settings(values: dict[str, Any]) -> dict[str, str]:
    """Settings that differ from the defaults. Reports get shared, so anything that may be a secret is hidden."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: "[hidden]" if _SECRET_NAME.search(str(k)) else hidden(v) for k, v in value.items()}
        return [hidden(one) for one in value] if isinstance(value, list) else value

    defaults = Settings().model_dump(mode="json")
    return {name: without_keys(str(v)) for name, v in hidden(values).items() if values[name] != defaults.get(name)}
