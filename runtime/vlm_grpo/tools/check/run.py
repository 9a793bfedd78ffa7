"""`vlm-grpo check`. Each stage continues with the rows that are still usable, so one run reports all problems."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_grpo.config.batch import count_steps
from vlm_grpo.config.components import DeviceConfig, ScheduleConfig, WorldConfig
from vlm_grpo.config.engine_plan import plan_engine, require_encodable_videos
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.distributed.world import World, joined_world
from vlm_grpo.launch.dispatch import ranks_that_start, run_on_ranks
from vlm_grpo.resolver.resolve import Resolved
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.tools.check.contact_sheet import draw_contact_sheet
from vlm_grpo.tools.check.whole_example import WholeExample
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.preflight.ideal import IdealCheck
from vlm_grpo.training.preflight.labels import LabelCheck
from vlm_grpo.training.preflight.ranking import RankingCheck
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.session import opened_rows

if TYPE_CHECKING:
    from vlm_grpo.training.memory.estimate import Hardware, MemoryEstimator


@dataclass(frozen=True)
class CheckOptions:
    data_only: bool = False
    rehearse: bool = False
    contact_sheet: Path | None = None
    device_memory_gb: float | None = None


def run_check(resolved: Resolved, options: CheckOptions, console: Console, report: dict[str, Any]) -> int:
    """Returns the exit status. Fills `report` stage by stage, so earlier results remain if a stage raises."""
    resolved.require("data_file_paths", *([] if options.data_only else ["model_name_or_path"]))
    with (
        joined_world(WorldConfig.of(resolved.settings), console)
        if options.rehearse
        else nullcontext(World()) as world
    ):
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
    """Runs the checks in this process. Returns True if more ranks must be started for the rehearsal."""
    settings = resolved.settings
    if settings.output_dir and not options.data_only and world.is_main:
        _check_output_dir(settings, console)
    world.announce("checking rows")
    with opened_rows(resolved, StopRequest(world.tick), console) as (rows, rewards):
        scorer = rewards.scorer
        if (sheet := options.contact_sheet) and world.is_main:
            drawn = draw_contact_sheet(rows.training, settings.box_frame or "pixels", sheet)
            console.say(f"Drew {drawn} rows in {sheet}" if drawn else "No row has an image to draw.")
        ideal, ranking = IdealCheck(scorer, settings, None), RankingCheck(scorer)
        checks = [LabelCheck(rewards, settings), *([ideal] if options.data_only else []), ranking]
        rows = rows.passing(checks, "Checking rows", settings, console)
        scorer.column_names = rows.columns
        report |= {**_counts(rows), "labels": ranking.label_kinds()}
        if options.data_only:
            report |= _counts(rows.for_training(settings, console))
            report["example"] = WholeExample(scorer, settings, None).of(rows)
            _probe_outside_rewards(ideal, ranking, console)
            return False
        return _check_with_model(settings, options, rows, rewards, ranking, world, console, report)


def _probe_outside_rewards(ideal: IdealCheck, ranking: RankingCheck, console: Console) -> None:
    """If a reward already fails on the ideal reply, the test with nearly correct replies is skipped."""
    for finding in ideal.probe_outside_rewards() or ranking.probe_reward_files(ideal.attempt):
        console.report(finding)


def _check_with_model(
    settings: Settings,
    options: CheckOptions,
    rows: RunRows,
    rewards: RewardSources,
    ranking: RankingCheck,
    world: World,
    console: Console,
    report: dict[str, Any],
) -> bool:
    from vlm_grpo.models.device import choose_placement, reporting_out_of_memory
    from vlm_grpo.tools.check.rehearsal import Rehearsal
    from vlm_grpo.tools.plan.vllm_share import vllm_advice
    from vlm_grpo.training.learner.schedule import learning_rate_schedule
    from vlm_grpo.training.memory.estimate import Hardware, MemoryEstimator
    from vlm_grpo.training.memory.findings import memory_findings
    from vlm_grpo.training.memory.shapes import ModelShape, RowShape
    from vlm_grpo.training.model_setup import describe_policy, load_learner, open_model, require_parallel_sizes
    from vlm_grpo.training.preflight.prompts import measure_rows
    from vlm_grpo.training.teacher_setup import load_teacher

    source, encoder = open_model(settings)
    require_parallel_sizes(settings, source.family, settings.nproc_per_node * settings.nnodes)
    measured = measure_rows(rows, encoder, rewards, settings, console)
    report |= {**_counts(measured.rows), "prompt_tokens": measured.prompts.statistics()}
    report["example"] = WholeExample(rewards.scorer, settings, encoder).of(measured.rows)
    _probe_outside_rewards(measured.ideal, ranking, console)
    if not measured.prompts.worst:
        return False
    report["steps"] = count_steps(settings, len(measured.rows.training))
    learning_rate_schedule(ScheduleConfig.of(settings), max(1, report["steps"]))
    ranks = settings.nproc_per_node * settings.nnodes
    plan = plan_engine(settings, ranks, console.report)
    require_encodable_videos(plan, settings, measured.prompts.has_video)
    settings = plan.with_precision(settings)
    placement = choose_placement(DeviceConfig.of(settings), console.report)
    hardware = Hardware.of(placement)
    if options.device_memory_gb:
        hardware = Hardware(options.device_memory_gb, bf16=settings.bf16 is not False)
    model = ModelShape(encoder.family, settings.trust_remote_code)
    row = RowShape.of(encoder.encode(measured.prompts.worst), encoder.family)
    teacher = ModelShape(measured.teacher.source.family, settings.trust_remote_code) if measured.teacher else None
    estimator = MemoryEstimator(model, row, len(measured.rows.training), plan, ranks, teacher)
    report["memory"] = estimator.estimate(settings, hardware).in_gb()
    for finding in memory_findings(estimator, settings, hardware) + vllm_advice(estimator, settings, hardware):
        console.report(finding)
    if not options.rehearse or any(world.gather(bool(console.errors))):
        return False
    # Without sharding, each rank needs as much memory as a single process, so no more ranks are started.
    available = ranks_that_start(settings) if plan.is_sharded else world.size
    if plan.is_sharded:
        estimator = estimator.on_ranks(available, settings)
        settings = _for_sharded_rehearsal(settings, estimator, Hardware.of(placement))
    if available > world.size:
        return True
    if plan.is_sharded and available < ranks:
        message = (
            f"The run is sharded over {ranks} ranks. "
            f"This rehearsal uses only {available} of them, so each rank may hold more of the model."
        )
        console.report(
            Finding(
                "warning",
                "fewer-ranks",
                message,
                "Do not use the rehearsal's peak memory as an estimate for the run.",
            )
        )
    world.announce("rehearsal")
    with reporting_out_of_memory(lambda: "rehearsal"):
        stop = StopRequest(world.tick)
        learner, _ = load_learner(settings, source, encoder, placement, None, stop, estimator.plan, world)
        if measured.teacher:
            learner.teacher = load_teacher(measured.teacher, settings, learner.engine, placement)
        describe_policy(learner.policy, placement, console)
        rehearsal = Rehearsal(settings, encoder, learner, rewards, stop, console).run(measured)
    report["rehearsal"] = {"engine": estimator.plan.name, "ranks": world.size, **rehearsal}
    return False


def _for_sharded_rehearsal(settings: Settings, estimator: MemoryEstimator, hardware: Hardware) -> Settings:
    """Settings for a rehearsal on the built-in sampler. Raises if the estimator's ranks are too few for it."""
    ranks, available = settings.nproc_per_node * settings.nnodes, estimator.ranks
    rehearsed = settings.with_values(rollout="builtin")
    if wanted_sampler(settings) != "builtin" and not estimator.fits(rehearsed, hardware):
        # The run itself samples with vLLM, so it never gathers the complete model.
        rehearsed = rehearsed.with_values(ds3_gather_for_generation=False)
    if available < ranks and not estimator.fits(rehearsed, hardware):
        message = (
            f"The run is sharded over {ranks} ranks. Only {available} can start here, "
            "and by the memory estimate, the rehearsal does not fit on so few ranks."
        )
        fix = (
            "Start `check --rehearse` in the same way as `train`: on the same machine, under srun or torchrun, "
            f"or with --launcher ray. To try it here anyway, pass --nproc_per_node {available} --nnodes 1."
        )
        raise InputError("rehearsal-needs-ranks", message, fix)
    return rehearsed


def _check_output_dir(settings: Settings, console: Console) -> None:
    """A problem with the folder is only a warning, because `train` may be started with another folder."""
    try:
        RunFolder(Path(str(settings.output_dir)).expanduser()).starting_point(settings, console.report)
    except InputError as error:
        console.report(_as_warning(error.findings[0]))


def _as_warning(finding: Finding) -> Finding:
    return Finding("warning", finding.code, finding.message, finding.fix, finding.file, finding.line)


def _counts(rows: RunRows) -> dict[str, int]:
    return {"rows": len(rows.training), "held_out_rows": len(rows.held_out), "bad_rows": rows.skipped}
