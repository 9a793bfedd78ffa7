"""`vlm-grpo check`: every stage goes on with the rows that are still usable, so that one run says it all."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.resolve import Resolved
from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding, InputError
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.preflight.contact_sheet import draw_contact_sheet
from vlm_grpo.preflight.ideal import IdealCheck
from vlm_grpo.preflight.labels import LabelCheck
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.session import opened_rows
from vlm_grpo.tracking.console import Console

if TYPE_CHECKING:
    from vlm_grpo.rewards.scorer import Scorer


@dataclass(frozen=True)
class CheckOptions:
    data_only: bool = False
    rehearse: bool = False
    contact_sheet: Path | None = None
    device_memory_gb: float | None = None


def run_check(resolved: Resolved, options: CheckOptions, console: Console, report: dict[str, Any]) -> None:
    """Fills `report` as it goes, so that it is there when a stage raises."""
    resolved.require("data_file_paths", *([] if options.data_only else ["model_name_or_path"]))
    settings = resolved.settings
    if settings.output_dir and not options.data_only:
        _check_output_dir(settings, console)
    with opened_rows(resolved, StopRequest(), console) as (rows, scorer):
        if sheet := options.contact_sheet:
            drawn = draw_contact_sheet(rows.training, settings.box_frame or "pixels", sheet)
            console.say(f"Drew {drawn} rows in {sheet}" if drawn else "No row has an image to draw.")
        ideal = IdealCheck(scorer, settings, None)
        checks = [LabelCheck(scorer, settings), *([ideal] if options.data_only else [])]
        rows = rows.passing(checks, "Checking rows", settings, console)
        scorer.column_names = rows.columns
        report |= _counts(rows)
        if options.data_only:
            report |= _counts(rows.for_training(settings, console))
            for finding in ideal.probe_outside_rewards():
                console.report(finding)
        else:
            _check_with_model(settings, options, rows, scorer, console, report)


def _check_with_model(
    settings: Settings,
    options: CheckOptions,
    rows: RunRows,
    scorer: Scorer,
    console: Console,
    report: dict[str, Any],
) -> None:
    import torch

    from vlm_grpo.assembly import count_steps
    from vlm_grpo.engines.choice import plan_engine, require_encodable_videos
    from vlm_grpo.learner.schedule import learning_rate_schedule
    from vlm_grpo.model_setup import describe_policy, load_learner, open_model
    from vlm_grpo.models.device import choose_placement, device_memory_gb, naming_out_of_memory
    from vlm_grpo.preflight.memory import Forecaster, forecast_memory
    from vlm_grpo.preflight.prompts import measure_rows
    from vlm_grpo.preflight.rehearsal import Rehearsal

    source, encoder = open_model(settings)
    measured = measure_rows(rows, encoder, scorer, settings, console)
    report |= {**_counts(measured.rows), "prompt_tokens": measured.prompts.statistics()}
    for finding in measured.ideal.probe_outside_rewards():
        console.report(finding)
    if not measured.prompts.worst:
        return
    report["steps"] = count_steps(settings, len(measured.rows.training))
    learning_rate_schedule(settings, max(1, report["steps"]))
    ranks = settings.nproc_per_node * settings.nnodes
    plan = plan_engine(settings, ranks, console.report)
    require_encodable_videos(plan, settings, measured.prompts.has_video)
    settings = plan.with_precision(settings)
    placement = choose_placement(settings, console.report)
    device_gb = options.device_memory_gb or device_memory_gb(placement.device)
    bf16 = settings.bf16 is not False if options.device_memory_gb else placement.dtype == torch.bfloat16
    forecaster = Forecaster(
        encoder.adapter, encoder.encode(measured.prompts.worst), len(measured.rows.training), plan, ranks
    )
    report["memory"], findings = forecast_memory(forecaster, settings, device_gb, bf16)
    for finding in findings:
        console.report(finding)
    if options.rehearse and not console.errors:
        with naming_out_of_memory(lambda: "rehearsal"):
            learner, _ = load_learner(settings, source, encoder, placement)
            describe_policy(learner.policy, placement, console)
            report["rehearsal"] = Rehearsal(settings, encoder, learner, scorer, console).run(measured)


def _check_output_dir(settings: Settings, console: Console) -> None:
    """Only a warning: the launch may well name another folder."""
    try:
        RunFolder(Path(str(settings.output_dir)).expanduser()).starting_point(settings, console.report)
    except InputError as error:
        console.report(_softened(error.findings[0]))


def _softened(finding: Finding) -> Finding:
    return Finding("warning", finding.code, finding.message, finding.fix, finding.file, finding.line)


def _counts(rows: RunRows) -> dict[str, int]:
    return {"rows": len(rows.training), "held_out_rows": len(rows.held_out), "bad_rows": rows.skipped}
