from pathlib import Path
from statistics import fmean

from vlm_grpo.cli.command import Outcome, resolve_and_report
from vlm_grpo.findings import InputError
from vlm_grpo.rewards.score_file import score_file
from vlm_grpo.tracking.console import Console


def help_text() -> str:
    return """\
usage: vlm-grpo score FILE [--json] [--config FILE] [REWARD SETTINGS]

Try rewards on replies of your own, without torch. FILE has rows such as

  {"method": "mcq", "response": "<answer>B</answer>", "ground_truth": "B"}

`method` is any built-in reward or method. Rows without one get --reward_funcs, which takes FILE.py:function.
Optional: response_length (tokens; default: words), problem, and for boxes image_size and resized_size as
[width, height], with --box_frame and --reply_box_frame. Reward files of VLM-R1's and TRL's kind get these sizes
and every other field. Those of EasyR1's kind get response, response_length and ground_truth."""


def run(arguments: list[str], console: Console) -> Outcome:
    if not arguments or arguments[0].startswith("--"):
        raise InputError("bad-argument", "The file to score comes first.", "See `vlm-grpo score --help`.")
    resolved = resolve_and_report(arguments[1:], console)
    scored = score_file(Path(arguments[0]).expanduser(), resolved, console)
    totals = [score.total if score.parts else None for _, score in scored]
    lines = [
        f"{'None' if total is None else format(total, '.6g')}\t{origin}"
        for (origin, _), total in zip(scored, totals, strict=True)
    ]
    if len(numbers := [total for total in totals if total is not None]) > 1:
        console.say(f"Mean of {len(numbers):,} rows: {fmean(numbers):.6g}")
    fields = {
        "scores": totals,
        "parts": [score.parts for _, score in scored],
        "timeouts": sum(score.timeouts for _, score in scored),
        "errors": sum(score.errors for _, score in scored),
        "unscored": sum(score.unscored for _, score in scored),
    }
    return Outcome("\n".join(lines), fields)
