"""`vlm-grpo check`: every stage goes on with the rows that are still usable, so that one run says it all."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.batch import count_steps
from vlm_grpo.config.resolve import Resolved
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_rollout
from vlm_grpo.findings import Finding, InputError
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.launch.dispatch import ranks_that_start, run_on_ranks
from vlm_grpo.preflight.contact_sheet import draw_contact_sheet
from vlm_grpo.preflight.ideal import IdealCheck
from vlm_grpo.preflight.labels import LabelCheck
from vlm_grpo.preflight.ranking import RankingCheck
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.ranks.world import World, joined_world
from vlm_grpo.session import opened_rows
from vlm_grpo.tracking.console import Console

if TYPE_CHECKING:
    from vlm_grpo.models.device import Placement
    from vlm_grpo.preflight.memory import Forecaster
    from vlm_grpo.rewards.scorer import Scorer


@dataclass(frozen=True)
class CheckOptions:
    data_only: bool = False
    rehearse: bool = False
    contact_sheet: Path | None = None
    device_memory_gb: float | None = None


def run_check(resolved: Resolved, options: CheckOptions, console: Console, report: dict[str, Any]) -> int:
    """Fills `report` as it goes, so that it is there when a stage raises. Returns the exit status."""
    resolved.require("data_file_paths", *([] if options.data_only else ["model_name_or_path"]))
    with joined_world(resolved.settings, console) if options.rehearse else nullcontext(World()) as world:
        world.connect_devices()
        needs_ranks = _check_here(resolved, options, world, console, report)
    if needs_ranks:
        outcome = run_on_ranks("check", ["--rehearse"], resolved, console)
        assert outcome is not None
        report |= {key: value for key, value in outcome.fields.items() if key == "rehearsal"}
        if outcome.status:
            return max(2, outcome.status)
    return 2 if console.errors else 0


def _check_here(
    resolved: Resolved, options: CheckOptions, world: World, console: Console, report: dict[str, Any]
) -> bool:
    """True if the rehearsal is left to ranks that are yet to start."""
    settings = resolved.settings
    if settings.output_dir and not options.data_only and world.is_main:
        _check_output_dir(settings, console)
    world.announce("checking rows")
    with opened_rows(resolved, StopRequest(world.tick), console) as (rows, scorer):
        if (sheet := options.contact_sheet) and world.is_main:
            drawn = draw_contact_sheet(rows.training, settings.box_frame or "pixels", sheet)
            console.say(f"Drew {drawn} rows in {sheet}" if drawn else "No row has an image to draw.")
        ideal, ranking = IdealCheck(scorer, settings, None), RankingCheck(scorer)
        checks = [LabelCheck(scorer, settings), *([ideal] if options.data_only else []), ranking]
        rows = rows.passing(checks, "Checking rows", settings, console)
        scorer.column_names = rows.columns
        report |= {**_counts(rows), "labels": ranking.label_kinds()}
        if options.data_only:
            report |= _counts(rows.for_training(settings, console))
            _probe_outside_rewards(ideal, ranking, console)
            return False
        return _check_with_model(settings, options, rows, scorer, ranking, world, console, report)


def _probe_outside_rewards(ideal: IdealCheck, ranking: RankingCheck, console: Console) -> None:
    """Near misses say nothing new of a reward that fails on the ideal reply."""
    for finding in ideal.probe_outside_rewards() or ranking.probe_reward_files(ideal.attempt):
        console.report(finding)


def _check_with_model(
    settings: Settings,
    options: CheckOptions,
    rows: RunRows,
    scorer: Scorer,
    ranking: RankingCheck,
    world: World,
    console: Console,
    report: dict[str, Any],
) -> bool:
    import torch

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
    _probe_outside_rewards(measured.ideal, ranking, console)
    if not measured.prompts.worst:
        return False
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
    if not options.rehearse or any(world.gather(bool(console.errors))):
        return False
    # An unsharded rank holds as much as one process does, so it needs no others.
    available = ranks_that_start(settings) if plan.is_sharded else world.size
    if plan.is_sharded:
        forecaster = forecaster.on_ranks(available, settings)
        settings = _for_sharded_rehearsal(settings, forecaster, placement)
    if available > world.size:
        return True
    if plan.is_sharded and available < ranks:
        message = f"The run is sharded over {ranks} ranks. One process rehearses it here, on the whole model."
        console.report(Finding("warning", "fewer-ranks", message, "Its peak memory is not the run's."))
    world.announce("rehearsal")
    with naming_out_of_memory(lambda: "rehearsal"):
        stop = StopRequest(world.tick)
        learner, _ = load_learner(settings, source, encoder, placement, None, stop, forecaster.plan, world)
        describe_policy(learner.policy, placement, console)
        rehearsal = Rehearsal(settings, encoder, learner, scorer, stop, console).run(measured)
    report["rehearsal"] = {"engine": forecaster.plan.name, "ranks": world.size, **rehearsal}
    return False


def _for_sharded_rehearsal(settings: Settings, forecaster: Forecaster, placement: Placement) -> Settings:
    """On the built-in sampler, and on the forecaster's ranks, which must be enough."""
    ranks, available = settings.nproc_per_node * settings.nnodes, forecaster.ranks
    rehearsed = settings.model_copy(update={"rollout": "builtin"})
    if wanted_rollout(settings) != "builtin" and not forecaster.fits(rehearsed, placement):
        # The run itself never gathers the whole model.
        rehearsed = rehearsed.model_copy(update={"ds3_gather_for_generation": False})
    if available < ranks and not forecaster.fits(rehearsed, placement):
        message = (
            f"The run is sharded over {ranks} ranks. Only {available} can start here, "
            "and by the forecast the rehearsal does not fit on that."
        )
        fix = (
            "Start `check --rehearse` as you will start `train`: on its machine, under srun or torchrun, or with "
            f"--launcher ray. --nproc_per_node {available} --nnodes 1 tries it here regardless."
        )
        raise InputError("rehearsal-needs-ranks", message, fix)
    return rehearsed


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
