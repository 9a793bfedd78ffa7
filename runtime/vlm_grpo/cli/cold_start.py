from vlm_grpo.cli import train
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, Outcome

_HELP = """\
usage: vlm-grpo cold-start [--reply_template TEXT] [--json] SETTINGS

Run a short supervised stage before reinforcement learning. Use it if the model never earns a reward, for example
because it never writes the required format.

The model learns each row's final assistant turn. With --reply_template, it learns that text instead, with the
row's label in place of {Answer}.

  vlm-grpo cold-start --config run.yaml --output_dir runs/cold --learning_rate 1e-5 --max_steps 20 \\
    --reply_template '<think>I look at the image.</think><answer>{Answer}</answer>'
  vlm-grpo train --config run.yaml --model_name_or_path runs/cold

The settings are those of `vlm-grpo train --help`. Settings about sampled replies have no effect, and
prompts_per_step is the number of rows per step. The defaults are one epoch, and a learning rate of 1e-5, or 1e-4
with --use_peft. The result is an ordinary run folder. If the run stops, the same command resumes it."""


def help_text() -> str:
    return _HELP


def run(arguments: list[str], console: Console) -> Outcome:
    if any(word.partition("=")[0] == "--supervised" for word in arguments):
        fix = "Remove it. For reinforcement learning, run `vlm-grpo train`."
        raise InputError("bad-argument", "cold-start sets --supervised itself.", fix)
    return train.run([*arguments, "--supervised", "true"], console)
