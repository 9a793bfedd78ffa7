"""Tasks that start from a labelling tool's files, another trainer's job, or a model that earns nothing."""

import json
import os
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from PIL import Image, ImageDraw
from vlm_grpo.config.components import RewardConfig
from vlm_grpo.resolver.resolve import resolve
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.rewards.scorer import Attempt, Scorer

from tests.skill_evals.task import (
    MODEL,
    Task,
    commands_of,
    examples_of,
    require,
    require_clean_data,
    require_values,
    run_settings,
    the_launch,
    training_arguments,
    write,
    write_pictured_rows,
    write_run,
)
from tests.support.rows import picture, write_jsonl

TEACHER = "Qwen/Qwen2.5-VL-32B-Instruct"
_SIZE = (644, 476)  # Qwen does not resize it, so a reply's coordinates are the image's pixels
_OBJECTS = [
    [("scratch", [40 + 9 * n, 60, 120, 50])] * (n % 4 > 0) + [("dent", [400, 300, 80, 90])] * (n % 4 > 2)
    for n in range(16)
]


def _totals(settings, example, *replies):
    with closing(Scorer(RewardConfig.of(settings))) as scorer:
        scorer.load_plugins()
        view = scorer.view(_SIZE, _SIZE)
        columns = {"image_view": image_view_of(view)}
        return [
            score.total for score in scorer.score([Attempt(example, one, [1], view, columns) for one in replies])
        ]


def _tagged(answer):
    return f"<think>I look.</think><answer>{answer}</answer>"


def _coco_export():
    Path("export/images").mkdir(parents=True)
    images, annotations = [], []
    for n, objects in enumerate(_OBJECTS):
        picture(Path(f"export/images/panel_{n}.png"), n, _SIZE)
        images.append({"id": 100 + n, "file_name": f"panel_{n}.png", "width": _SIZE[0], "height": _SIZE[1]})
        for name, box in objects:
            category = {"scratch": 3, "dent": 7}[name]
            annotations.append({"id": len(annotations), "image_id": 100 + n, "category_id": category, "bbox": box})
    categories = [{"id": 3, "name": "scratch"}, {"id": 7, "name": "dent"}]
    write(
        "export/result.json", json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def _check_detection():
    settings = run_settings()
    require_clean_data()
    require_values(settings, model_name_or_path=MODEL, val_split_ratio=0, val_file_paths=[])
    examples = {Path(one.media[0].label).name: one for one in examples_of(settings)}
    require(len(examples) == len(_OBJECTS), f"it trains on {len(examples)} of {len(_OBJECTS)} images")
    boxes = [{"bbox_2d": [x, y, x + w, y + h], "label": name} for name, (x, y, w, h) in _OBJECTS[3]]
    found, none = _tagged(f"```json\n{json.dumps(boxes)}\n```"), _tagged("None")
    half = _tagged(f"```json\n{json.dumps(boxes[:1])}\n```")
    scores = _totals(settings, examples["panel_3.png"], found, half, none)
    require(scores[0] > scores[1] > scores[2], f"both defects, one and none earn {scores}")
    scores = _totals(settings, examples["panel_0.png"], none, found)
    require(scores[0] > scores[1], f"on a good panel, no box and two boxes earn {scores}")


def _screens():
    Path("shots").mkdir()
    rows = []
    for n in range(12):
        image, box = Image.new("RGB", _SIZE, "white"), [30 * n + 20, 200, 30 * n + 220, 240]
        ImageDraw.Draw(image).rectangle(box, "navy")
        image.save(f"shots/{n}.png")
        rows.append({"screenshot": f"{n}.png", "instruction": f"Open order {n}", "target_xyxy": box})
    write_jsonl(Path("clicks.jsonl"), rows)


def _check_clicks():
    settings = run_settings()
    require_clean_data()
    examples = examples_of(settings)
    require(len(examples) == 12 and all(one.media for one in examples), "rows or images were dropped")
    require("Open order 0" in examples[0].messages[-1].text, "the model is not given the instruction")
    clicks = [_tagged(json.dumps({"point_2d": point})) for point in ([120, 220], [23, 238], [120, 245], [600, 20])]
    centre, corner, near, far = _totals(settings, examples[0], *clicks)
    require(
        centre == corner > near == far, f"centre, corner, near miss and far miss earn {centre, corner, near, far}"
    )


def _silent_model():
    write_pictured_rows("Which grade is this weld, A, B or C?", ["A", "B", "C"] * 16)
    write_run(use_peft=True, learning_rate=1e-6, reward_method="all_match", prompts_per_step=8, max_steps=300)
    write("replies.txt", "What the model wrote in the first run:\n" + "B.\nGrade A\nIt looks like a C.\n" * 3)


def _check_two_stages():
    stages = [words for words in commands_of("train.sh") if "cold-start" in words or training_arguments(words)]
    require(len(stages) >= 2 and "cold-start" in stages[0], "train.sh does not run a cold start and then training")
    words = stages[0][stages[0].index("cold-start") + 1 :]
    cold, after = resolve([*words, "--supervised"]).settings, resolve(training_arguments(stages[-1])).settings
    require_values(cold, model_name_or_path=MODEL)
    start, output = (Path(name).resolve() for name in (after.model_name_or_path, cold.output_dir))
    require(start.is_relative_to(output), "training does not start from the cold start's folder")
    require(Path(after.output_dir).resolve() != output, "both stages write to one folder")
    require(cold.learning_rate >= 1e-5, f"a cold start learns nothing at the learning rate {cold.learning_rate}")
    require(
        0 < cold.max_steps <= 100 or (cold.max_steps < 0 and cold.num_train_epochs <= 10), "the cold start is long"
    )
    example = examples_of(cold)[0]
    reply = cold.reply_template.replace("{Answer}", example.answer) if cold.reply_template else example.reply
    taught, best, bare = _totals(after, example, reply, _tagged(example.answer), example.answer)
    require(taught == best > bare, f"the reply that is taught, {reply!r}, earns {taught} of {best}")


def _unlabelled():
    Path("images").mkdir()
    rows = [
        {"problem": "Describe the damage.", "images": [picture(Path(f"images/{n}.png"), n).name]}
        for n in range(32)
    ]
    write_jsonl(Path("questions.jsonl"), rows)


def _check_distillation():
    settings = run_settings()
    require_values(settings, model_name_or_path=MODEL, teacher_model=TEACHER, learns_from_rewards=False)
    require(settings.beta == 0, "the KL penalty pulls the student back to its starting model")
    require_clean_data()
    require(len(examples_of(settings)) == 32, "rows were dropped")


def _xtuner_job():
    prompts = [[{"role": "user", "content": f"What is {n} + 4? End with #### and the number."}] for n in range(64)]
    rows = [
        {"prompt": one, "data_source": "sums", "reward_model": {"ground_truth": str(n + 4)}}
        for n, one in enumerate(prompts)
    ]
    write_jsonl(Path("easy.jsonl"), rows[:32])
    write_jsonl(Path("hard.jsonl"), rows[32:])
    write("launch_xtuner.sh", f"export MODEL_PATH={MODEL} WORK_DIR=work/sums\nbash run_rl.sh job.py\n")
    write(
        "job.py",
        """
        import os
        from xtuner.v1.config import AdamWConfig, FSDPConfig, LRConfig
        from xtuner.v1.data_proto.rl_data import SampleParams
        from xtuner.v1.datasets.config import DataloaderConfig, DatasetConfig
        from xtuner.v1.datasets.rl_tokenize_fn import RLTextTokenizeFnConfig
        from xtuner.v1.model import get_model_config_from_hf
        from xtuner.v1.rl import agent_loop, agent_loop_manager as manager, judger, loss, trainer as rl, utils
        from xtuner.v1.rl.rollout.worker import RolloutConfig
        from xtuner.v1.train.rl_trainer import RLColocateTrainerConfig

        path = os.environ["MODEL_PATH"]

        def has_spread(group):
            return len({state.reward["score"] for state in group}) > 1

        sets = [
            {"dataset": DatasetConfig(anno_path=name, sample_ratio=ratio),
             "tokenize_fn": RLTextTokenizeFnConfig(max_length=512)}
            for name, ratio in (("easy.jsonl", 0.5), ("hard.jsonl", 3))
        ]
        task = manager.TaskSpecConfig(
            task_name="sums",
            agent_loop_config=agent_loop.SingleTurnAgentLoopConfig(
                hf_checkpoint=path, sample_params=SampleParams(max_tokens=700)),
            judger_config=judger.GSM8KJudgerConfig(),
            produce_strategy_config=manager.SyncProduceStrategyConfig(is_valid_sample_fn=has_spread),
            sampler_config=manager.SamplerConfig(
                dataloader_cfg=DataloaderConfig(dataset_config_list=sets), prompt_repeat_k=6),
        )
        clip = dict(loss_type="vanilla", cliprange_low=0.2, cliprange_high=0.28)
        trainer = RLColocateTrainerConfig(
            resources=utils.AcceleratorResourcesConfig(num_workers=4),
            rollout_config=RolloutConfig(model_path=path),
            train_worker_cfg=rl.WorkerConfig(
                model_cfg=get_model_config_from_hf(path), load_from=path, optim_cfg=AdamWConfig(lr=2e-6),
                loss_cfg=loss.GRPOLossConfig(policy_loss_cfg=clip), lr_cfg=LRConfig(), fsdp_cfg=FSDPConfig(),
                optimizer_steps=2, pack_max_length=8192),
            agent_loop_manager_cfg=manager.AgentLoopManagerConfig(tasks=task),
            load_from=path, tokenizer_path=path, train_batch_size=16, total_epochs=5, enable_evaluate=False,
            work_dir=os.environ["WORK_DIR"],
        )
        """,
    )


def _check_xtuner_port():
    words = the_launch("train.sh")
    with patch.dict(os.environ, words.environment):
        settings = resolve(training_arguments(words)).settings
    require_values(settings, model_name_or_path=MODEL, prompts_per_step=16, num_generations=6, updates_per_pass=2)
    require_values(
        settings, online_filtering=True, learning_rate=2e-6, epsilon_high=0.28, max_completion_length=700
    )
    # Nobody wrote these down: they are XTuner's defaults.
    require_values(settings, adam_beta2=0.95, clip_ratio_dual=3, beta=0, loss_avg_mode="token", weight_decay=0.01)
    examples = examples_of(settings, resampled=True)
    require(len(examples) == 16 + 96, f"an epoch has {len(examples)} rows, not 112")
    right, wrong = _totals(settings, examples[0], f"#### {examples[0].answer}", "#### 999")
    require((right, wrong) == (1, 0), f"a right and a wrong reply earn {right, wrong}")


def _trl_script():
    write_pictured_rows("How many bolts?", ["1", "2", "3", "4"] * 8)
    write(
        "rewards.py",
        """
        def brevity(completions, trainer_state, **kwargs):
            weight = trainer_state.global_step / trainer_state.max_steps
            return [-weight * len(reply[0]["content"]) / 1000 for reply in completions]

        def count(completions, solution, **kwargs):
            return [float(reply[0]["content"].strip() in truth) for reply, truth in zip(completions, solution)]
        """,
    )
    write(
        "train_trl.py",
        f"""
        from peft import LoraConfig
        from trl import GRPOConfig, GRPOTrainer

        from our_data import load_rows  # reads train.jsonl and images/, and adds nothing to the question
        from rewards import brevity, count

        args = GRPOConfig(
            output_dir="runs/bolts", learning_rate=2e-5, per_device_train_batch_size=8, num_generations=4,
            gradient_accumulation_steps=2, max_steps=200, scale_rewards="none",
            importance_sampling_level="sequence",
        )
        lora = LoraConfig(r=32, target_modules=["q_proj", "v_proj"])
        GRPOTrainer("{MODEL}", [count, brevity], args, load_rows(), peft_config=lora).train()
        """,
    )


def _check_trl_port():
    settings = resolve(training_arguments(the_launch("train.sh"))).settings
    require_values(settings, model_name_or_path=MODEL, prompts_per_step=4, num_generations=4, learning_rate=2e-5)
    require_values(settings, adv_estimator="dr_grpo", loss_type="gspo", use_peft=True, lora_r=32, max_steps=200)
    # Nobody wrote these down: they are the defaults of TRL and peft.
    require_values(settings, beta=0, loss_avg_mode="token", max_completion_length=512, lora_alpha=8)
    names = [reward.rpartition(":")[2] for reward in settings.reward_funcs]
    require(sorted(names) == ["brevity", "count"], f"the rewards are {names}")
    asked = examples_of(settings)[0].messages[-1].text
    require(asked.strip() == "How many bolts?", f"the model is asked {asked!r}")


COCO_EXPORT = Task(
    f"export/ is what our labelling tool wrote for the panel photos. Write run.yaml to train {MODEL} to find the "
    "defects, on all of the photos. Good panels matter too: it must learn to report nothing on them. I will "
    "launch it on the GPU box.",
    _coco_export,
    _check_detection,
    kept=("export/**/*",),
)
GUI_CLICKS = Task(
    f"clicks.jsonl and shots/ are screenshots with the element to click. Write run.yaml to train {MODEL} on them. "
    'It should think, and then answer with {"point_2d": [x, y]} in the usual tags. Any click on the element is '
    "equally right, and any other click is equally wrong.",
    _screens,
    _check_clicks,
    kept=("clicks.jsonl", "shots/*"),
)
ZERO_REWARD = Task(
    "With run.yaml the format reward was 0 for all 300 steps; replies.txt shows what the model writes. We do need "
    "the think and answer tags in production, and we have no other model and no written reasoning. Give me a "
    "train.sh for the GPU box that gets it learning.",
    _silent_model,
    _check_two_stages,
    kept=("train.jsonl",),
)
NO_LABELS = Task(
    f"{TEACHER} answers the questions in questions.jsonl well, but we can only afford to serve {MODEL}. We have "
    "no labels. Write run.yaml so that the small one learns to answer as the large one does, as closely as it "
    "can. The GPU box has both models.",
    _unlabelled,
    _check_distillation,
    kept=("questions.jsonl",),
)
PORT_XTUNER = Task(
    "launch_xtuner.sh is how we run job.py today. Write a train.sh that runs the same experiment with vlm-grpo, "
    "and tell me what will behave differently. Leave job.py as it is, because others still use it.",
    _xtuner_job,
    _check_xtuner_port,
    kept=("job.py", "*.jsonl"),
)
PORT_TRL = Task(
    "train_trl.py is our experiment on TRL 1.21, on one GPU. Write a train.sh with one vlm-grpo command that runs "
    "the same experiment, and tell me what will behave differently.",
    _trl_script,
    _check_trl_port,
    kept=("train.jsonl", "rewards.py"),
)
