from dataclasses import asdict

from vlm_grpo.cli.command import resolve_and_report
from vlm_grpo.config.reference import settings_help
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.launch.dispatch import run_on_ranks
from vlm_grpo.launch.variables import adopt_scheduler

_HELP = """\
usage: vlm-grpo train [--recipe NAME] [--config FILE] [--json] SETTINGS
       vlm-grpo train config=FILE data.train_files=... [SETTINGS]

Train with GRPO. The settings have the same names as in VLM-R1, and --config reads them from a flat YAML file.
The second form above takes EasyR1's or SkyRL's keys. --config also runs an XTuner config, job.py. The fields of
TRL's GRPOConfig, --peft_config and ms-swift's --external_plugins work as flags, with the defaults below.

  vlm-grpo train --model_name_or_path Qwen/Qwen2.5-VL-3B-Instruct --output_dir runs/first \\
    --data_file_paths train.jsonl --image_folders images --prompts_per_step 8 --freeze_vision_modules

To train on N devices of this machine, pass --nproc_per_node N. For several machines, see `vlm-grpo multinode`.
On Ctrl-C or SIGTERM, the run saves a checkpoint and exits. Run the same command again to resume.
In the list below, each setting is followed by its default."""


def help_text() -> str:
    return f"{_HELP}\n{settings_help()}"


def run(arguments: list[str], console: Console) -> Outcome:
    adopt_scheduler()
    resolved = resolve_and_report(arguments, console)
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    if outcome := run_on_ranks("train", [], resolved, console):  # every argument is a setting
        return outcome
    from vlm_grpo.training.session import run_training

    result = run_training(resolved, console)
    trained = not (resolved.settings.val_only or resolved.settings.debug_rollout)
    what = f"The model after {result.step} steps is" if trained else "The results are"
    return Outcome(f"{what} in {result.output_dir}", asdict(result))
