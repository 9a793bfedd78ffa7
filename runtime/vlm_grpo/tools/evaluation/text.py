"""Formats a report as a table for the terminal."""

import re
from typing import Any

LABELS = {
    "accuracy": "Accuracy",
    "parse_rate": "Parse rate",
    "accuracy_among_parsed": "Accuracy among parsed",
    "lenient_accuracy": "Lenient accuracy",
    "mean_iou": "Mean IoU",
    "mean_temporal_iou": "Mean temporal IoU",
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "nms_ap": "NMS-AP",
    "accuracy_with_tool": "Accuracy with the tool",
    "accuracy_without_tool": "Accuracy without the tool",
    "accuracy_with_random_crop": "Accuracy with a random crop",
    "gain_over_no_tool": "Gain over no tool",
    "gain_over_random_crop": "Gain over a random crop",
    "reward": "Reward",
    "completion_length": "Tokens per reply",
    "turns": "Turns",
}


def report_text(report: dict[str, Any]) -> str:
    difference = report.get("difference")
    columns = [report, *([report["baseline"], difference] if difference else [])]
    lines = [f"Model: {report['name']}", *([f"Baseline: {report['baseline']['name']}"] if difference else [])]
    lines += [f"{report['rows']:,} rows, {report['replies']:,} replies; 95% intervals in brackets", ""]
    table = [["", "Model", "Baseline", "Difference"]] if difference else []
    for key in report:
        if key in LABELS or re.fullmatch(r"pass@\d+|rewards/.+", key):
            table.append([LABELS.get(key, key), *(cell(one, key, one is difference) for one in columns)])
    for file in report.get("by_file", {}):
        cells = (cell(one.get("by_file", {}).get(file, {}), "accuracy") for one in columns)
        table.append([f"Accuracy on {file}", *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if difference and difference["accuracy"] is not None:
        lines += [
            "",
            f"Of {difference['rows']:,} paired rows, {difference['better_rows']:,} are better and "
            f"{difference['worse_rows']:,} worse (sign test, p = {difference['p_value']:.2g}).",
            f"The difference in accuracy, {difference['accuracy']:+.3f}, has three parts:",
            f"  {difference['from_format']:+.3f} format alone: a correct answer in a form that the reward rejects",
            f"  {difference['from_answering']:+.3f} rows where only one of the two models gave an answer",
            f"  {difference['from_answers']:+.3f} rows where both models gave an answer",
        ]
    return "\n".join(lines)


def cell(figures: dict[str, Any], key: str, signed: bool = False) -> str:
    if figures.get(key) is None:
        return "-" if key in figures else ""
    style = "+.3f" if signed else ".3f"
    bounds = figures["intervals"].get(key)
    return f"{figures[key]:{style}}" + (f" [{bounds[0]:{style}}, {bounds[1]:{style}}]" if bounds else "")
