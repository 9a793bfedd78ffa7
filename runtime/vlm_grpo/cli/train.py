from dataclasses import asdict

from vlm_grpo.cli.command import Outcome, resolve_and_report
from vlm_grpo.config.reference import settings_help
from vlm_grpo.launch.dispatch import run_on_ranks
from vlm_grpo.launch.variables import adopt_scheduler
from vlm_grpo.tracking.console import Console

_HELP = """\
usage: vlm-grpo train [--recipe NAME] [--config FILE] [--json] SETTINGS
       vlm-grpo train config=FILE data.train_files=... [SETTINGS]

Train with GRPO. Settings are spelled as in VLM-R1; --config reads the same names from flat YAML.
The second form is EasyR1's.

  vlm-grpo train --model_name_or_path Qwen/Qwen2.5-VL-3B-Instruct --output_dir runs/first \\
    --data_file_paths train.jsonl --image_folders images --prompts_per_step 8 --freeze_vision_modules

--nproc_per_node N trains on N devices of this machine; `vlm-grpo multinode` prints the commands for several.
Ctrl-C and SIGTERM save and exit; the same command then continues. Defaults follow each name."""


def help_text() -> str:
    return f"{_HELP}\n{settings_help()}"


def run(arguments: list[str], console: Console) -> Outcome:
    adopt_scheduler()
    resolved = resolve_and_report(arguments, console)
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    if outcome := run_on_ranks("train", [], resolved, console):  # every argument is a setting
        return outcome
    from vlm_grpo.session import run_training

    result = run_training(resolved, console)
    trained = not (resolved.settings.val_only or resolved.settings.debug_rollout)
    what = f"The model after {result.step} steps is" if trained else "The results are"
    return Outcome(f"{what} in {result.output_dir}", asdict(result))
