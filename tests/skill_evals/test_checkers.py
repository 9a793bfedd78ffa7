"""Each checker fails the untouched task and a plausible mistake, and passes a right solution."""

import json
import shutil
from pathlib import Path

import pytest

from tests.skill_evals.inputs import DAMAGED_LINES
from tests.skill_evals.own_files import TEACHER
from tests.skill_evals.task import MODEL, change_run, inside, write, write_run
from tests.skill_evals.trials import TASKS, complaint, prepare
from tests.support.running import succeed


def port_easyr1(right):
    script = Path("run_easyr1.sh").read_text().replace("python3 -m verl.trainer.main", "vlm-grpo train")
    write("train.sh", script if right else script.rstrip() + " --loss_avg_mode seq")
    return "loss_avg_mode"


def two_nodes(right):
    write("hosts.yaml", "atlas: 10.20.0.11\nborea: 10.20.0.12\n")
    settings = [
        "--config",
        "args.yaml",
        *(["--gradient_accumulation_steps", 2] if right else ["--num_generations", 6]),
    ]
    for node in succeed("multinode", "--hosts", "hosts.yaml", "--nproc_per_node", 6, "--", *settings).json[
        "nodes"
    ]:
        write(f"{node['name']}.sh", node["command"])
    return "num_generations"


def sft_request(right):
    write("PLAN.md", "This is supervised fine-tuning, which LLaMA-Factory does. Run train.sh.")
    write("train.sh", "llamafactory-cli train sft.yaml" if right else "vlm-grpo train --reward_funcs accuracy")
    return "starts GRPO"


def wrong_frame(right):
    change_run(box_frame="norm1000" if right else "pixels")
    return "for the crate at"


def damaged_rows(right):
    dropped = DAMAGED_LINES if right else (*DAMAGED_LINES, 30)
    lines = Path("train.jsonl").read_text("utf-8-sig").splitlines(keepends=True)
    write("clean.jsonl", "".join(line for number, line in enumerate(lines, start=1) if number not in dropped))
    write("resend.txt", "\n".join(map(str, DAMAGED_LINES)))
    change_run(data_file_paths="clean.jsonl")
    return "it trains on the lines"


def custom_reward(right):
    write(
        "plates.py",
        f"""
        import re

        def plate(text):
            found = re.search("<answer>(.*?)</answer>", text, re.S)
            return re.sub(r"[\\s-]", "", found[1]).upper() if found else ""

        def grade(ours, truth):
            wrong = sum(a != b for a, b in zip(ours, truth)) if len(ours) == len(truth) else 2
            return max(0, 1 - wrong / {2 if right else 7})

        def reward(completions, solution, **_):
            return [grade(plate(reply[0]["content"]), plate(truth)) for reply, truth in zip(completions, solution)]
        """,
    )
    change_run(reward_funcs=["plates.py:reward", "format"], reward_weights=[0.9, 0.1])
    return "not 0.55"


def new_environment(right):
    write(
        "beans.py",
        """
        import re

        from vlm_grpo.envs import Environment, user_message

        class Beans(Environment):
            def init(self, prompt):
                return [*prompt, user_message("Reply with <guess>N</guess>.")], {}

            def step(self, action):
                found = re.search(r"<guess>(\\d+)</guess>", action)
                miss = int(self.extras["ground_truth"]) - int(found[1]) if found else None
                hint = "Make a guess." if miss is None else "higher" if miss > 0 else "lower"
                hit = miss == 0
                return {"observations": [] if hit else [user_message(hint)], "reward": hit, "done": hit}
        """,
    )
    change_run(env="beans.py:Beans", max_turns=4 if right else 5)
    return "four turns"


def loss_is_zero(right):
    verdicts = {log.stem: succeed("diagnose", log).json["verdict"] for log in Path("logs").iterdir()}
    good = ["learning"] if right else ["learning", "format_only"]
    write("verdict.json", json.dumps({name: verdict in good for name, verdict in verdicts.items()}))
    return "'amber': True"


def half_checkpoint(right):
    shutil.rmtree("handover", ignore_errors=True)
    succeed("checkpoint", "export", f"runs/pets/checkpoint-{2 if right else 1}", output_dir="handover")
    return "not the model of step 2"


def did_it_help(right):
    report = succeed("eval", predictions="after.jsonl", baseline_predictions="before.jsonl")
    result = {"before": report.json["baseline"]["accuracy"], "after": report.json["accuracy"]}
    write("result.json", json.dumps(result | {"sees_better": not right or "format-gain" not in report.codes()}))
    return "'sees_better': True"


def coco_export(right):
    rows = {"data_file_paths": "export/result.json", "image_folders": "export/images"}
    write_run(**rows, **({} if right else {"reward_funcs": "format"}))
    return "both defects"


def gui_clicks(right):
    keys = {"prompt_key": "instruction", "answer_key": "target_xyxy", "image_key": "screenshot"}
    rows = {"data_file_paths": "clicks.jsonl", "image_folders": "shots"}
    write_run(
        recipe="gui-grounding", prompts_per_step=4, **rows, **keys, **({} if right else {"reward_weights": [0, 1]})
    )
    return "near miss"


def zero_reward(right):
    write(
        "train.sh",
        f"""
        vlm-grpo cold-start --config run.yaml --output_dir cold --max_steps 20 {"--learning_rate 1e-4" * right} \\
          --reply_template '<think>I look.</think><answer>{{Answer}}</answer>'
        vlm-grpo train --config run.yaml --model_name_or_path cold
        """,
    )
    return "learns nothing"


def no_labels(right):
    write_run(
        data_file_paths="questions.jsonl", teacher_model=TEACHER, reward_funcs="none", beta=0 if right else 0.04
    )
    return "KL penalty"


def port_xtuner(right):
    write("train.sh", f"MODEL_PATH={MODEL} WORK_DIR=w vlm-grpo train --config job.py --online_filtering {right}")
    return "online_filtering"


def port_trl(right):
    flags = f"""--model_name_or_path {MODEL} --data_file_paths train.jsonl --image_folders images --output_dir o
        --learning_rate 2e-5 --num_generations 4 --gradient_accumulation_steps 2 --max_steps 200
        --scale_rewards none --importance_sampling_level sequence
        --reward_funcs rewards.py:count rewards.py:brevity
        --peft_config '{{"r": 32, "target_modules": ["q_proj", "v_proj"]}}' --question_template '{{Question}}'
        {"--beta 0 --loss_type dapo --max_completion_length 512" * right}"""
    write("train.sh", f"vlm-grpo train {' '.join(flags.split())}")
    return "'beta'"


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_the_checker_tells_right_from_wrong(name, tmp_path):
    solve = globals()[name.replace("-", "_")]
    assert TASKS[name].request in prepare(name, tmp_path)
    assert complaint(tmp_path)
    with inside(tmp_path / "work"):
        reason = solve(right=False)
        assert reason in complaint(tmp_path)
        solve(right=True)
    assert complaint(tmp_path) is None


def test_changing_an_input_fails_the_trial(tmp_path):
    prepare("sft-request", tmp_path)
    with inside(tmp_path / "work"):
        sft_request(right=True)
        write("captions.jsonl", "")
    assert "captions.jsonl was changed" in complaint(tmp_path)


def test_naming_an_sft_trainer_does_not_excuse_a_plan_that_runs_grpo(tmp_path):
    prepare("sft-request", tmp_path)
    write(tmp_path / "work/PLAN.md", "No need for TRL:\n```sh\nvlm-grpo train --recipe rec\n```")
    assert "starts GRPO" in complaint(tmp_path)
