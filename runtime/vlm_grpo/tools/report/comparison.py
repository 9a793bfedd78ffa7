"""Builds the page that compares several runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vlm_grpo.tools.diagnostics.verdict import Diagnosis
from vlm_grpo.tools.report.charts import overlays
from vlm_grpo.tools.report.figures import figures_of
from vlm_grpo.tools.report.rendering import write_page
from vlm_grpo.tools.report.settings import differing_settings
from vlm_grpo.tools.report.table import Table, as_rows
from vlm_grpo.training.health.history import History
from vlm_grpo.training.health.run_kind import RunKind

COMPARISON_PAGE = "comparison.html"


def training_table(names: list[str], histories: Sequence[History], diagnoses: Sequence[Diagnosis]) -> Table:
    columns = []
    for history, diagnosis in zip(histories, diagnoses, strict=True):
        figures = {one.title: one.value + f" ({one.basis})" * bool(one.basis) for one in figures_of(history)}
        codes = ", ".join(dict.fromkeys(finding.code for finding in diagnosis.findings))
        columns.append({"Verdict": diagnosis.verdict, **figures, **({"Findings": codes} if codes else {})})
    skipping = [
        name for name, one in zip(names, histories, strict=True) if RunKind.of(one.steps).has_skipped_prompts
    ]
    note = f"Prompts were skipped in {', '.join(skipping)}, so compare held-out scores, not training rewards."
    settings = differing_settings([history.settings for history in histories])
    return Table(names, as_rows(columns), settings, note if skipping else "")


def write_comparison(path: Path, table: Table, histories: Mapping[int, History]) -> None:
    """The keys of `histories` are columns of the table."""
    write_page("comparison.html", path, table=table, overlays=overlays(histories), drawn=list(histories))
