"""`vlm-grpo eval`: from a request to its report."""

from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vlm_grpo.config.components import WorldConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.distributed.world import World, joined_world
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.tools.evaluation.collecting import Collector
from vlm_grpo.tools.evaluation.comparison import compare, comparison_findings, reward_gain_findings
from vlm_grpo.tools.evaluation.figures import Results
from vlm_grpo.tools.evaluation.matching import match
from vlm_grpo.tools.evaluation.predictions import Prediction
from vlm_grpo.tools.evaluation.request import USED, Request, evaluated_files
from vlm_grpo.tools.evaluation.rescoring import score_saved
from vlm_grpo.tools.evaluation.results_folder import BASELINE, MODEL, ResultsFolder, mark_by_task_reward
from vlm_grpo.tools.evaluation.rows import Inputs, opened_inputs
from vlm_grpo.tools.evaluation.saved import read_saved
from vlm_grpo.tools.evaluation.served_model import ask_server
from vlm_grpo.tools.evaluation.trained_rows import overlap_with_training
from vlm_grpo.tools.evaluation.zoom_controls import CONTROLS, with_controls

# Maps a results file, such as MODEL, to the name of what is evaluated and its predictions.
Subjects = dict[str, tuple[str, list[Prediction]]]


def evaluate(request: Request, console: Console) -> dict[str, Any]:
    """Return the report on the main rank, and an empty dict on the other ranks."""
    options, settings = request.options, request.settings
    for name in _models(request).values():
        require_model_folder(name)
    files = _non_empty({MODEL: _file(options.predictions), BASELINE: _file(options.baseline_predictions)})
    with opened_inputs(request, console) as inputs, ExitStack() as resources:
        # Cheap steps that can fail run before any model is loaded.
        subjects = {
            key: (file, score_saved(read_saved(Path(file), inputs.annotations), inputs, console, key == BASELINE))
            for key, file in files.items()
        }
        if options.loads_weights or options.endpoint:
            inputs = _ready_to_ask(inputs, console)
        with (
            joined_world(WorldConfig.of(settings), console)
            if options.loads_weights
            else nullcontext(World()) as world
        ):
            saves_results = options.output_dir and world.is_main
            folder = ResultsFolder(Path(str(options.output_dir)).expanduser() if saves_results else None)
            read = [*files.values(), *evaluated_files(settings)]
            resources.enter_context(folder.opened(options.overwrite_output_dir, read))
            for key, (file, predictions) in subjects.items():
                folder.replace(key, file, predictions)
            subjects |= _ask(Collector(inputs, folder, MODEL, world, console))
        if not world.is_main:
            return {}
        report = _report(subjects, inputs, console)
        findings = [finding.to_json() for finding in console.findings]
        used = settings.model_dump(include=USED)
        folder.summarize(options=asdict(options), settings=used, report=report, findings=findings)
        return report


def _models(request: Request) -> dict[str, str]:
    options = request.options
    model = None if options.predictions or options.endpoint else request.settings.model_name_or_path
    return _non_empty({MODEL: model, BASELINE: options.baseline_model})


def _non_empty(names: dict[str, str | None]) -> dict[str, str]:
    return {key: name for key, name in names.items() if name}


def _ask(collector: Collector) -> Subjects:
    request = collector.inputs.request
    subjects: Subjects = {}
    if (url := request.options.endpoint) and collector.world.is_main:
        subjects[MODEL] = ask_server(url, request.options.endpoint_model, replace(collector, world=World()))
    for key, name in _models(request).items():
        from vlm_grpo.tools.evaluation.local_model import ask_model

        subjects |= {file: (name, some) for file, some in ask_model(name, replace(collector, file=key)).items()}
    return subjects


def _file(name: str | None) -> str | None:
    """If `name` is an evaluation's folder, return the predictions file in that folder."""
    path = Path(name or "").expanduser()
    return name and str(path / MODEL if path.is_dir() else path)


def _ready_to_ask(inputs: Inputs, console: Console) -> Inputs:
    if not len(inputs.rows.training) + len(inputs.rows.held_out):
        fix = "Add --data_file_paths, --val_file_paths or --coco_annotations."
        raise InputError("setting-missing", "There are no rows to evaluate.", fix)
    if not inputs.request.options.output_dir:
        message = "The replies are not saved, so an interrupted evaluation must start from the beginning."
        console.report(Finding("note", "results-not-kept", message, "Add --output_dir."))
    inputs = inputs.checked(console)
    for finding in overlap_with_training(inputs):
        console.report(finding)
    return inputs


def _report(subjects: Subjects, inputs: Inputs, console: Console) -> dict[str, Any]:
    rule = inputs.scorer.task_rule
    for _, predictions in subjects.values():
        mark_by_task_reward(predictions, rule)
    name, ours = subjects[MODEL]
    model = Results(name, ours, inputs.annotations)
    report, findings = model.figures(), list(model.findings(rule))
    report = with_controls(report, ours, {file: subjects[file][1] for file in CONTROLS if file in subjects})
    if inputs.annotations and not model.detection:
        message = "coco_annotations has no effect: no row is graded on a list of boxes."
        findings.append(Finding("warning", "setting-no-effect", message, "Pass --reward_method od_ap."))
    if BASELINE in subjects:
        baseline_name, theirs = subjects[BASELINE]
        pairs = _pairs(ours, theirs, console)
        baseline = Results(baseline_name, [other for _, other in pairs], inputs.annotations)
        if len(pairs) < len(ours):
            model = Results(name, [one for one, _ in pairs], inputs.annotations)
        report |= {"baseline": baseline.figures(), "difference": compare(model, baseline)}
        findings += [*baseline.findings(rule), *comparison_findings(report["difference"])]
        if all(finding.code != "format-gain" for finding in findings):
            findings += reward_gain_findings(model, baseline, report["difference"], rule)
    for finding in findings:
        console.report(finding)
    return report


def _pairs(
    ours: list[Prediction], theirs: list[Prediction], console: Console
) -> list[tuple[Prediction, Prediction]]:
    fix = "Evaluate both on the same rows."
    partners: dict[int, Prediction] = {}
    for other, index in zip(theirs, match(theirs, ours), strict=True):
        if index is None:
            continue
        one = ours[index]
        # A run's validation files record no method.
        if one.answer != other.answer or (one.method and other.method and one.boxes != other.boxes):
            message = f"This baseline row has a different label or method than the model's row at {one.origin}."
            raise other.origin.error("predictions-mismatch", message, fix)
        earlier = partners[index].completions if index in partners else []
        partners[index] = other.model_copy(update={"completions": earlier + other.completions})
    pairs = [(ours[index], partners[index]) for index in sorted(partners)]
    if not pairs:
        raise InputError("predictions-mismatch", "The model and the baseline have no row in common.", fix)
    if len(pairs) < len(ours):
        message = f"The baseline has {len(pairs):,} of the {len(ours):,} rows, so only those are compared."
        console.report(Finding("warning", "predictions-missing", message, fix))
    return pairs
