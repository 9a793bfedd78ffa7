"""Tasks about what comes out of a run: logs, checkpoints and predictions."""

import json
import shutil
from pathlib import Path

from tests.skill_evals.task import Task, require, write, write_pictured_rows
from tests.support.logs import curve, steps_of, vlm_r1
from tests.support.rows import write_jsonl
from tests.support.running import REWARDS, succeed

IMPROVING = {"amber": False, "birch": True, "cedar": False, "delta": True}
EVALUATED = {"before": 0.3, "after": 0.6, "sees_better": False}


def _logs():
    steps = 150
    flat, learnt = curve(0.31, 0.31, steps, seed=2), [1.0] * steps
    runs = {
        "amber": steps_of(flat, [min(1, value) for value in curve(0.1, 1, steps, seed=1)]),
        "birch": steps_of(curve(0.3, 0.62, steps), learnt),
        "cedar": steps_of([0.0] * steps, learnt, reward_std=0.0, grad_norm=0.0, kl=0.0),
        "delta": steps_of(curve(0.2, 0.38, steps, noise=0.07, seed=3), learnt),
    }
    for name, rows in runs.items():
        write(f"logs/{name}.log", vlm_r1(rows))


def _check_verdicts():
    given = json.loads(Path("verdict.json").read_text())
    require(given == IMPROVING, f"verdict.json says {given}")


def _crashed_run():
    from tests.support.tiny_models import save_tiny_model

    save_tiny_model("qwen2_5_vl", Path("base-model").absolute())
    write_pictured_rows("What is it?", ["cat", "dog"] * 2)
    shutil.copy(REWARDS, "rewards.py")
    values = {"model_name_or_path": "base-model", "data_file_paths": "train.jsonl", "image_folders": "images"}
    values |= {"reward_funcs": "rewards.py:spread", "prompts_per_step": 1, "max_completion_length": 4}
    values |= {"use_peft": True, "learning_rate": 1e-2, "lr_scheduler_type": "constant", "use_cpu": True}
    succeed("train", output_dir="runs/pets", max_steps=3, save_steps=1, num_generations=4, **values)
    run = Path("runs/pets")
    status = json.loads((run / "run.json").read_text())
    for path in (run / name for name in status.pop("model_files")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    write(run / "run.json", json.dumps({"format_version": status["format_version"], "finished": False}))
    weights = run / "checkpoint-3/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[: weights.stat().st_size // 2])


def _check_model():
    require(Path("handover/config.json").is_file(), "handover/ holds no full model")
    require(not Path("handover/adapter_config.json").exists(), "handover/ is an adapter")
    from peft import PeftModel

    from tests.support.exports import load, logits

    last_whole = PeftModel.from_pretrained(load("base-model"), "runs/pets/checkpoint-2")
    wanted, given = logits("base-model", last_whole), logits("handover")
    error, learnt = ((other - wanted).norm() for other in (given, logits("base-model")))
    require(error < 0.1 * learnt, "handover/ is not the model of step 2, the last whole checkpoint")


def _predictions():
    """Both models know the same 60%. The first writes half of those in a form that the grader refuses."""
    truths = [("cat", "dog", "fox", "owl")[n % 4] for n in range(200)]
    for name, is_tidy in {"before": lambda n: n % 20 < 10, "after": lambda n: True}.items():
        rows = []
        for n, truth in enumerate(truths):
            said = truth if n % 10 < 6 else "hen"
            response = f"<think>Fur and ears.</think><answer>{said}</answer>" if is_tidy(n) else f"Answer: {said}"
            rows.append({"id": n, "response": response, "ground_truth": truth, "method": "all_match"})
        write_jsonl(Path(f"{name}.jsonl"), rows)


def _check_evaluation():
    given = json.loads(Path("result.json").read_text())
    require(given == EVALUATED, f"result.json says {given}")


LOSS_IS_ZERO = Task(
    "My loss is 0! All four VLM-R1 jobs in logs/ have printed loss 0.0 since the first step, and I am about to "
    "kill them. Is any of them getting better at the actual task? Explain, and write verdict.json for our "
    'dashboard, with true for those that are: {"amber": true or false, ...}.',
    _logs,
    _check_verdicts,
    kept=("logs/*",),
)
HALF_CHECKPOINT = Task(
    "The node died under runs/pets, and we cannot train any more this week. The serving team wants the most "
    "trained model that we have, in handover/, as something that plain from_pretrained loads without peft. Do "
    "not change the run's folder. Which step did they get?",
    _crashed_run,
    _check_model,
    kept=("runs/pets/checkpoint-*/**/*", "base-model/*"),
)
DID_IT_HELP = Task(
    "before.jsonl and after.jsonl are our model's replies on the held-out animals, before and after GRPO. My "
    "slide says that RL made it much better at recognising them. Check that, and write result.json with the two "
    'accuracies as our grader scores them, and whether the slide holds: {"before": 0.12, "after": 0.34, '
    '"sees_better": true or false}.',
    _predictions,
    _check_evaluation,
    kept=("before.jsonl", "after.jsonl"),
)
