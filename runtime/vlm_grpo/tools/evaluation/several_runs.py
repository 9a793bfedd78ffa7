"""`vlm-grpo eval RUN RUN ...`: evaluates each run with its own settings, and compares the results."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, Outcome
from vlm_grpo.core.processes import is_under_torchrun
from vlm_grpo.tools.diagnostics.sources import read_history
from vlm_grpo.tools.evaluation.request import Options, Request, evaluated_files, resolve_request
from vlm_grpo.tools.evaluation.text import LABELS, cell
from vlm_grpo.tools.export.usage import run_settings
from vlm_grpo.tools.report.comparison import COMPARISON_PAGE, write_comparison
from vlm_grpo.tools.report.settings import differing_settings
from vlm_grpo.tools.report.table import Table, as_rows, short_names
from vlm_grpo.training.health.history import History


def evaluate_runs(
    runs: Sequence[str],
    options: Options,
    arguments: Sequence[str],
    evaluate: Callable[[Request], Outcome],
    console: Console,
) -> Outcome:
    """Without a baseline, the first run is the baseline of the others."""
    _require_local_models(options)
    paths = [Path(run).expanduser() for run in runs]
    names = short_names(paths)
    # Every run is checked before the first model is loaded.
    requests = [resolve_request(replace(options, run=run), arguments) for run in runs]
    histories = _histories(paths) if options.output_dir else {}
    has_baseline = options.baseline_model is not None or bool(options.baseline_predictions)
    reports = []
    with _results_folder(options, requests, console) as folder:
        paired = _have_rows_of_first(names, requests, console)
        for number, (name, request) in enumerate(zip(names, requests, strict=True)):
            console.say(f"Run {number + 1} of {len(runs)}: {name}")
            own = replace(request.options, output_dir=str(folder / name))
            if number and paired[number] and not has_baseline:
                own = replace(own, baseline_predictions=str(folder / names[0]))
            outcome = evaluate(replace(request, options=own))
            if outcome.status:
                return outcome
            reports.append(outcome.fields)
    columns = [_column(report, None if has_baseline else names[0]) for report in reports]
    settings = differing_settings([run_settings(path) for path in paths])
    table = Table(names, as_rows(columns), settings, "95% intervals are in brackets.")
    fields: dict[str, Any] = {"runs": reports, "settings": table.settings}
    if not options.output_dir:
        return Outcome(str(table), fields)
    write_comparison(page := folder / COMPARISON_PAGE, table, histories)
    return Outcome(f"{table}\nThe table and the training curves are in {page}", fields | {"report": str(page)})


def _require_local_models(options: Options) -> None:
    for name in ("predictions", "endpoint"):
        if getattr(options, name):
            message = f"--{name} gives the replies of one model, so it cannot be combined with several runs."
            raise InputError("bad-argument", message, f"Name one run, or remove --{name}.")
    if is_under_torchrun():
        message = "Several runs cannot be evaluated under torchrun or srun."
        raise InputError("bad-argument", message, "Start the command once, with --nproc_per_node N.")


@contextmanager
def _results_folder(options: Options, requests: Sequence[Request], console: Console) -> Iterator[Path]:
    """The later runs read the first run's replies from this folder."""
    if options.output_dir:
        yield Path(options.output_dir).expanduser()
        return
    if any(request.settings.launcher == "ray" for request in requests):
        message = "On Ray, comparing several runs needs a folder that every node can reach."
        raise InputError("setting-missing", message, "Add --output_dir.")
    message = "The replies are not saved, so an interrupted evaluation must start from the beginning."
    console.report(Finding("note", "results-not-kept", message, "Add --output_dir."))
    with TemporaryDirectory(prefix="vlm_grpo_eval_") as folder:
        yield Path(folder)


def _have_rows_of_first(names: Sequence[str], requests: Sequence[Request], console: Console) -> list[bool]:
    """For each run, whether it is evaluated on the same files and split as the first run."""

    def rows_of(request: Request) -> object:
        settings = request.settings
        split = settings.val_split_ratio and (settings.val_split_ratio, settings.order_seed)
        return list(map(os.path.realpath, evaluated_files(settings))), split or None

    same = [rows_of(request) == rows_of(requests[0]) for request in requests]
    if others := [name for name, is_same in zip(names, same, strict=True) if not is_same]:
        message = (
            f"The held-out rows of {', '.join(others)} are not those of {names[0]}, so the figures are not "
            "directly comparable."
        )
        fix = "Pass --val_file_paths, with rows that none of the runs trained on."
        console.report(Finding("warning", "predictions-mismatch", message, fix))
    return same


def _histories(paths: Sequence[Path]) -> dict[int, History]:
    """The training logs, by column. Checkpoints of one run share a log, and a copied checkpoint has none."""
    columns: dict[Path, int] = {}
    for number, path in enumerate(paths):
        for folder in (path.resolve(), path.resolve().parent):
            if (folder / "run.json").is_file():
                columns.setdefault(folder, number)
                break
    return {number: read_history(folder) for folder, number in columns.items()}


def _column(report: dict[str, Any], first_run: str | None) -> dict[str, str]:
    """`first_run` is the run that served as the baseline, if the user named no baseline."""
    column = {"Rows": f"{report['rows']:,}"}
    for key in report:
        if key in LABELS or key in report["intervals"] or key.startswith("rewards/"):
            column[LABELS.get(key, key)] = cell(report, key)
    for file, figures in report.get("by_file", {}).items():
        column[f"Accuracy on {file}"] = cell(figures, "accuracy")
    if difference := report.get("difference"):
        if not first_run:
            column["Baseline's accuracy"] = cell(report["baseline"], "accuracy")
        for key in ("accuracy", "mean_iou", "ap"):
            if key in difference:
                column[f"{LABELS[key]} minus {first_run or 'baseline'}"] = cell(difference, key, signed=True)
    return column
