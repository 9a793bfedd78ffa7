from pathlib import Path
from statistics import fmean

from vlm_grpo.cli.command import resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, Outcome
from vlm_grpo.tools.score_file import score_file


def help_text() -> str:
    return """\
usage: vlm-grpo score FILE [--json] [--config FILE] [REWARD SETTINGS]

Test rewards on replies that you write. torch is not required. FILE has rows such as

  {"method": "mcq", "response": "<answer>B</answer>", "ground_truth": "B"}

`method` names any built-in reward or method. Rows without `method` are scored by --reward_funcs, which also
accepts FILE.py:function. These fields are optional:

  response_length            The length of the reply in tokens. Default: its number of words.
  problem                    The question.
  image_size, resized_size   [width, height]. Used for boxes and points, with --box_frame and --reply_box_frame.

With --model_name_or_path, the frame of the replies and the resized size are those of training. They are read
from the model's files on this machine, and nothing is downloaded.

Reward functions in the style of VLM-R1 or TRL receive these sizes, image_view and every other field.
Reward functions in the style of EasyR1 receive response, response_length and ground_truth."""


def run(arguments: list[str], console: Console) -> Outcome:
    if not arguments or arguments[0].startswith("--"):
        raise InputError(
            "bad-argument", "The file to score must be the first argument.", "See `vlm-grpo score --help`."
        )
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
