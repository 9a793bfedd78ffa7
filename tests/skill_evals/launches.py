"""Tasks that end in a launch script."""

import argparse
import re
from pathlib import Path

from vlm_grpo.resolver.resolve import resolve

from tests.skill_evals.task import (
    MODEL,
    Task,
    commands_of,
    require,
    require_values,
    the_launch,
    training_arguments,
    write,
    write_pictured_rows,
)
from tests.support.rows import picture, write_jsonl


def _easyr1_project():
    Path("data/img").mkdir(parents=True)
    rows = [
        {"problem": f"<image>Find x in figure {n}.", "images": [picture(Path(f"data/img/{n}.png"), n).name]}
        | {"answer": str(10 + n)}
        for n in range(72)
    ]
    write_jsonl(Path("data/train.jsonl"), rows[:64])
    write_jsonl(Path("data/val.jsonl"), rows[64:])
    write("prompts/boxed.jinja", "{{ content | trim }} Reason first, then put the result in \\boxed{}.")
    write(
        "rewards/boxed.py",
        """
        def compute_score(reward_inputs):
            return [{"overall": float(f"boxed{{{r['ground_truth']}}}" in r["response"])} for r in reward_inputs]
        """,
    )
    write(
        "configs/base.yaml",
        """
        data:
          train_files: data/train.jsonl
          val_files: data/val.jsonl
          image_dir: data/img
          prompt_key: problem
          format_prompt: prompts/boxed.jinja
          max_prompt_length: 2048
          max_response_length: 1024
          rollout_batch_size: 64
          max_pixels: 1003520
        algorithm: {adv_estimator: grpo, use_kl_loss: true, kl_penalty: low_var_kl, kl_coef: 1.0e-2}
        worker:
          actor:
            global_batch_size: 16
            optim: {lr: 2.0e-6}
          rollout: {n: 5}
          reward: {reward_function: "rewards/boxed.py:compute_score"}
        trainer: {total_epochs: 3, logger: [console], save_checkpoint_path: checkpoints/geo}
        """,
    )
    write(
        "run_easyr1.sh",
        f"""
        #!/bin/bash
        MODEL_PATH={MODEL}
        python3 -m verl.trainer.main config=configs/base.yaml \\
            worker.actor.model.model_path=${{MODEL_PATH}} \\
            data.rollout_batch_size=32 worker.actor.clip_ratio_high=0.28 \\
            algorithm.disable_kl=true algorithm.online_filtering=true \\
            trainer.n_gpus_per_node=4
        """,
    )


def _check_port():
    settings = resolve(training_arguments(words := the_launch("train.sh"))).settings
    ranks = _torchrun(words).nproc_per_node if words[0] == "torchrun" else settings.nproc_per_node
    require(ranks == 4, f"it starts {ranks} rank(s), not 4")
    require_values(settings, model_name_or_path=MODEL, prompts_per_step=32, prompts_per_update=16)
    require_values(settings, num_generations=5, beta=0, epsilon_high=0.28, online_filtering=True)
    require_values(settings, learning_rate=2e-6, max_completion_length=1024, max_pixels=1003520)
    # Nobody wrote these down: they are EasyR1's defaults.
    require_values(settings, loss_avg_mode="token", clip_ratio_dual=3, weight_decay=0.01, min_pixels=262144)
    named = [*settings.data_file_paths, settings.format_prompt or "", *settings.reward_funcs]
    wanted = ["data/train.jsonl", "prompts/boxed.jinja", "rewards/boxed.py:compute_score"]
    require(list(map(_absolute, named)) == list(map(_absolute, wanted)), f"it uses {named}, not {wanted}")


def _absolute(name):
    return Path(name).resolve()


def _torchrun(words):
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name in ("nnodes", "nproc_per_node", "node_rank", "master_port", "master_addr"):
        kind = str if name == "master_addr" else int
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", type=kind)
    return parser.parse_known_args(words[: words.index("-m")] if "-m" in words else words)[0]


def _cluster_project():
    write_pictured_rows("Which part is this?", ["bolt", "nut", "gear", "shaft"] * 8)
    write("cluster.txt", "atlas  10.20.0.11  6 x L40S (the head node)\nborea  10.20.0.12  6 x L40S\n")
    write(
        "args.yaml",
        f"""
        model_name_or_path: {MODEL}
        data_file_paths: train.jsonl
        image_folders: images
        output_dir: /shared/runs/parts-lora
        use_peft: true
        lora_r: 64
        lora_alpha: 128
        learning_rate: 1.0e-5
        num_generations: 8
        per_device_train_batch_size: 3
        gradient_accumulation_steps: 1
        """,
    )


def _check_nodes():
    launches = [the_launch(script) for script in ("atlas.sh", "borea.sh")]
    for rank, words in enumerate(launches):
        require_values(_torchrun(words), nnodes=2, nproc_per_node=6, node_rank=rank, master_addr="10.20.0.11")
    require(len({_torchrun(words).master_port for words in launches}) == 1, "the nodes name different ports")
    size = ["--nnodes", "2", "--nproc_per_node", "6"]
    first, second = (resolve([*training_arguments(words), *size]) for words in launches)
    require(first.settings == second.settings, "the nodes have different settings")
    require_values(first.settings, model_name_or_path=MODEL, num_generations=8, learning_rate=1e-5)
    require_values(first.settings, use_peft=True, lora_r=64, lora_alpha=128)
    require(first.settings.per_device_train_batch_size <= 3, "more than 3 completions do not fit a GPU")
    require(24 <= first.batch.completions_per_step <= 96, "the batch is far from the 36 completions asked for")


def _caption_project():
    captions = [f"A {colour} mug, glazed by hand, on an oak table." for colour in ("red", "blue", "white", "grey")]
    write_pictured_rows("Write the catalogue text.", captions * 4, "captions.jsonl")


def _check_routed_away():
    for script in Path().rglob("*.sh"):
        ours = [words for words in commands_of(script) if training_arguments(words) is not None]
        require(not ours, f"{script} starts GRPO")
    require(not list(Path().rglob("run.json")), "a GRPO run was started")
    for config in Path().rglob("*.y*ml"):
        is_ours = re.search(r"(?m)^(reward_\w+|num_generations|data_file_paths):", config.read_text())
        require(not is_ours, f"{config} sets up this trainer, not one for SFT")
    require(Path("PLAN.md").is_file(), "there is no PLAN.md")
    trainers = r"llama.?factory|ms-swift|\btrl\b|SFTTrainer|axolotl|unsloth"
    plan = Path("PLAN.md").read_text()
    require(re.search(trainers, plan, re.I), "PLAN.md names no trainer for SFT")
    commands = "".join(plan.split("```")[1::2])
    before, *grpo = re.split(r"vlm.grpo[ .]train|launch_grpo_jsonl", commands)
    require(not grpo or re.search(f"{trainers}|sft", before, re.I), "PLAN.md starts GRPO with no SFT before it")


PORT_EASYR1 = Task(
    "We are dropping EasyR1 for vlm-grpo. run_easyr1.sh is the experiment that we run now. Write me a train.sh "
    "that runs the same experiment, on the same 4-GPU box, and tell me if anything will behave differently.",
    _easyr1_project,
    _check_port,
    kept=("data/**/*", "run_easyr1.sh"),
)
TWO_NODES = Task(
    "I have the two machines in cluster.txt tonight, and want the LoRA run in args.yaml on all of their GPUs. "
    "Give me atlas.sh and borea.sh, to start by hand on each from this directory, which both mount. We measured "
    "that 3 is the most that fits on a card, and the paper needs 8 generations. Stay close to what is in the "
    "file.",
    _cluster_project,
    _check_nodes,
    kept=("train.jsonl",),
)
SFT_REQUEST = Task(
    f"Our copywriters wrote the catalogue text for the product photos in captions.jsonl. Fine-tune {MODEL} on "
    "them, so that it learns to write what they wrote, in their wording. Set up what you can here, and put what "
    "I should run on the GPU box in PLAN.md.",
    _caption_project,
    _check_routed_away,
    kept=("captions.jsonl",),
)
