"""Whether the zoom tool helps: the same rows are evaluated again without the tool, and with random crops."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from vlm_grpo.tools.evaluation.figures import flattened
from vlm_grpo.tools.evaluation.predictions import Prediction
from vlm_grpo.tools.evaluation.results_folder import RANDOM_CROP, WITHOUT_TOOL
from vlm_grpo.training.estimates import paired_difference, share

# Maps a control's results file to its value of the environment's option `crops`.
CONTROLS = {WITHOUT_TOOL: "none", RANDOM_CROP: "random"}
_KEYS = {
    WITHOUT_TOOL: ("accuracy_without_tool", "gain_over_no_tool"),
    RANDOM_CROP: ("accuracy_with_random_crop", "gain_over_random_crop"),
}


def with_controls(
    report: dict[str, Any], ours: Sequence[Prediction], controls: Mapping[str, Sequence[Prediction]]
) -> dict[str, Any]:
    """The report, with the accuracy of each control and the model's paired gain over it."""
    right, estimates = _right_by_row(ours), {}
    for file, predictions in controls.items():
        (accuracy, gain), theirs = _KEYS[file], _right_by_row(predictions)
        estimates["accuracy_with_tool"] = share([right[row] for row in theirs])
        estimates[accuracy] = share(list(theirs.values()))
        estimates[gain] = paired_difference([right[row] - value for row, value in theirs.items()])
    added = flattened(estimates)
    return report | added | {"intervals": report["intervals"] | added["intervals"]}


def _right_by_row(predictions: Sequence[Prediction]) -> dict[int | None, float]:
    return {one.row: fmean(sample.score.correct for sample in one.completions) for one in predictions}
