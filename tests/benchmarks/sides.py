"""One job of a benchmark, in a process of its own: a trainer's run, or something that must not stay in memory."""

import json
import math
import os
import resource
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tests.benchmarks.reward import place_in_batch
from tests.benchmarks.workloads import BETA, LEARNING_RATE, LORA_ALPHA, LORA_R, QUESTION, Workload, prepare

RATED_STEPS = 12


class JobFailed(Exception):
    """`partial` has the steps that a run of ours had taken by then, if there are any to count."""

    def __init__(self, message, partial):
        super().__init__(message)
        self.partial = partial


def in_own_process(job, workload, folder, environment=None, seconds=None, **arguments):
    request = json.dumps([job, asdict(workload), str(folder), arguments])
    root = Path(__file__).resolve().parents[2]
    command = [sys.executable, "-m", "tests.benchmarks.sides", request]
    path, problem = folder / "result.json", None
    path.unlink(missing_ok=True)
    try:
        subprocess.run(
            command, check=True, stdout=2, cwd=root, env=os.environ | (environment or {}), timeout=seconds
        )
    except subprocess.TimeoutExpired:
        problem = f"was stopped after {seconds:.0f} s"
    except subprocess.CalledProcessError as error:
        problem = f"exited with status {error.returncode}"
    shutil.rmtree(folder / "ours", ignore_errors=True)
    result = json.loads(path.read_text()) if path.exists() else None
    if result and job != "ready":  # each side must have done the work that the comparison assumes
        lengths, grad_norms = result.pop("lengths"), result.pop("grad_norms")
        if set(lengths) != {workload.tokens} or not all(norm > 0 for norm in grad_norms):
            raise JobFailed(f"{job} did other work: reply lengths {lengths}, gradient norms {grad_norms}", None)
    if problem:
        raise JobFailed(f"{job} {problem}", result if result and len(result.get("seconds", ())) > 1 else None)
    return result


def write_result(folder, result):
    """Whole or not at all, since the job may be stopped at any time."""
    (folder / "result.part").write_text(json.dumps(result))
    (folder / "result.part").replace(folder / "result.json")


def run_ours(workload, folder, steps, share_prompt=True, cpu_tuning=True):
    import torch
    from vlm_grpo.cli.main import main
    from vlm_grpo.models.cpu import host_heap, thin_products
    from vlm_grpo.models.varlen import use_windowed_attention
    from vlm_grpo.models.varlen_kernels import choose_kernel
    from vlm_grpo.training import model_setup
    from vlm_grpo.training.checkpoints.saver import Saver
    from vlm_grpo.training.trainer import Trainer

    from tests.benchmarks.floor import rates

    measured, setup, after_step = [], {}, Trainer._after_step

    def measure_between_steps(trainer):
        """A shared machine's speed changes from minute to minute."""
        if trainer.progress.step <= RATED_STEPS:
            measured.append(rates(trainer.learner.policy.model))
        policy = trainer.learner.policy
        language = policy.varlen.__name__ if policy.varlen and share_prompt else "sdpa"
        setup["attention"] = [language, policy.model.config.vision_config._attn_implementation]
        setup["optimizer"] = "fused AdamW on torch.float32" if workload.fp32_optimizer else "adamw_bf16"
        after_step(trainer)
        write_result(folder, result())

    def result():
        rows = [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]
        return {
            "seconds": [row["time/step"] for row in rows],
            "lengths": [row["completion_length"] for row in rows],
            "grad_norms": [row["grad_norm"] for row in rows],
            "phases": [{name[5:]: row[name] for name in row if name.startswith("time/")} for row in rows],
            "rates": measured,
            "setup": setup,
            "host_peaks_gb": [row["memory/host_peak_gb"] for row in rows],
            "sampler_gap": max(row["sampler_gap"] for row in rows),
            "peak_gb": peak_gb(workload),
        }

    def with_fast_windows(model):
        """As for TRL: with sdpa, most of the baseline's time would go into one call a window."""
        if workload.on_gpu and (kernel := choose_kernel(torch.device("cuda", 0), print)):
            use_windowed_attention(model, kernel)
        return model

    Trainer._after_step = measure_between_steps
    Saver.final_model = lambda *_: None  # writing it would only use up the time limit
    if not cpu_tuning:
        thin_products.MIN_WEIGHT = host_heap.MIN_PARAMETERS = math.inf
        model_setup.store_in_bf16 = lambda *_: None
    if not share_prompt:
        load = model_setup.load_weights
        model_setup.load_weights = lambda settings, *arguments: with_fast_windows(load(settings, *arguments))
    flags = {
        "model_name_or_path": workload.model_path(folder),
        "processor_kwargs": json.dumps(workload.processor_kwargs),
        "data_file_paths": folder / "rows.jsonl",
        "output_dir": folder / "ours",
        "question_template": "{Question}",
        "reward_funcs": f"{Path(__file__).with_name('reward.py')}:place_in_batch",
        "freeze_vision_modules": workload.frozen,
        "gradient_checkpointing": workload.checkpointing,
        "prompts_per_step": workload.prompts,
        "num_generations": workload.group,
        "min_completion_length": workload.tokens,
        "max_completion_length": workload.tokens,
        "beta": BETA,
        "learning_rate": LEARNING_RATE,
        "max_steps": steps,
        "shuffle": False,  # so that every side has the same pictures in each step
        "share_prompt": share_prompt,
        "save_strategy": "no",
        "use_cpu": not workload.on_gpu,
        **({} if cpu_tuning else {"replay_decoding": False}),
        **({"use_peft": True, "lora_r": LORA_R, "lora_alpha": LORA_ALPHA} if workload.lora else {}),
        **({} if workload.fp32_optimizer else {"optim": "adamw_bf16"}),
    }
    if main(["train", *(f"--{name}={value}" for name, value in flags.items())]):
        sys.exit("vlm-grpo failed")
    return result()


def run_trl(workload, folder, steps, options):
    import torch
    from datasets import Dataset
    from datasets import Image as ImageColumn
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from vlm_grpo.models.families.registry import family_for
    from vlm_grpo.models.varlen import use_windowed_attention
    from vlm_grpo.models.varlen_kernels import flash_attn_kernel, obstacle_to, torch_kernel

    phases = []

    def now():
        if workload.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            phases.append({"step": -now(), "sample": 0.0, "rollout": 0.0})

        def on_step_end(self, *_, **__):
            last = phases[-1]
            last["step"] += now()
            rollout = last.pop("rollout")
            last |= {"reference": rollout - last["sample"], "update": last["step"] - rollout}

    def timed(name, method):
        def run(*arguments, **keywords):
            start, result = now(), method(*arguments, **keywords)
            phases[-1][name] += now() - start
            return result

        return run

    class TimedTrainer(GRPOTrainer):
        _generate = timed("sample", GRPOTrainer._generate)
        _generate_and_score_completions = timed("rollout", GRPOTrainer._generate_and_score_completions)

    path = workload.model_path(folder)
    has_flash = workload.on_gpu and not obstacle_to(flash_attn_kernel, torch.device("cuda"))
    attention = {"attn_implementation": "flash_attention_2" if has_flash else "sdpa"}
    # On one device, TRL's way to an fp32 optimizer is fp32 weights under autocast.
    dtype = torch.float32 if workload.fp32_optimizer else torch.bfloat16
    model = AutoModelForImageTextToText.from_pretrained(path, dtype=dtype, **attention)
    family = family_for(model.config)
    if workload.frozen:
        for name, weight in model.named_parameters():
            weight.requires_grad_(family.part_of(name) == "language")
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if family.part_of(name) == "language" and name != "lm_head"]
    placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    rows = [
        {"prompt": [{"role": "user", "content": QUESTION}], "image": str(folder / f"{index}.jpg")}
        for index in range(steps * workload.prompts)
    ]
    settings = {
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": workload.group,
        "gradient_accumulation_steps": workload.prompts,
        "num_generations": workload.group,
        "max_completion_length": workload.tokens,
        "generation_kwargs": {
            "min_new_tokens": workload.tokens,
            "suppress_tokens": [token for token in placeholders if token is not None],
        },
        "shuffle_dataset": False,
        "loss_type": "grpo",
        "beta": BETA,
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "max_steps": steps,
        "gradient_checkpointing": workload.checkpointing,
        "bf16": workload.on_gpu,
        "use_cpu": not workload.on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if workload.on_gpu:  # as in ours: cuDNN would build an attention plan for every new size of picture
        torch.backends.cuda.enable_cudnn_sdp(False)
    trainer = TimedTrainer(
        model,
        place_in_batch,
        GRPOConfig(**settings | options),
        Dataset.from_list(rows).cast_column("image", ImageColumn()),
        # As TRL loads it. It pads prompts of unequal length on the left, and expects that of the processor too.
        processing_class=AutoProcessor.from_pretrained(path, padding_side="left", **workload.processor_kwargs),
        callbacks=[Clock()],
        peft_config=LoraConfig(r=LORA_R, lora_alpha=LORA_ALPHA, target_modules=targets) if workload.lora else None,
    )
    if workload.on_gpu:  # as ours is. Its buffers stay in fp32
        trainer.ref_model.set_attn_implementation(attention["attn_implementation"])
        for weight in trainer.ref_model.parameters():
            weight.data = weight.data.bfloat16()
        if not has_flash and not obstacle_to(torch_kernel, torch.device("cuda")):
            # With sdpa, most of TRL's time would go into one call a window, which flash-attn spares it.
            for one in (model, trainer.ref_model):
                use_windowed_attention(one, torch_kernel)
        torch.cuda.reset_peak_memory_stats()
    assert workload.lora or trainer.ref_model.dtype == (torch.bfloat16 if workload.on_gpu else torch.float32)
    trainer.train()
    logs = [row for row in trainer.state.log_history if "grad_norm" in row]
    return {
        "seconds": [one["step"] for one in phases],
        "lengths": [row["completions/mean_length"] for row in logs],
        "grad_norms": [row["grad_norm"] for row in logs],
        "phases": phases,
        "setup": {
            "attention": [
                model.config.text_config._attn_implementation,
                model.config.vision_config._attn_implementation,
            ],
            "optimizer": f"fused AdamW on {dtype}",
        },
        "peak_gb": peak_gb(workload),
    }


def peak_gb(workload):
    if workload.on_gpu:
        import torch

        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def get_ready(workload, folder, steps):
    import torch

    from tests.benchmarks.floor import count

    if workload.on_gpu and not torch.cuda.is_available():
        sys.exit("This workload needs a CUDA GPU. Workload g is its miniature for the CPU.")
    prepare(workload, folder, steps)
    machine = {"hardware": f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"}
    if workload.on_gpu:
        card = torch.cuda.get_device_properties(0)
        machine = {"hardware": card.name, "device_gb": card.total_memory / 1e9}
    return count(workload, folder, steps) | machine


def main():
    job, fields, folder, arguments = json.loads(sys.argv[1])
    run = {
        "ours": run_ours,
        "plain": partial(run_ours, share_prompt=False),
        "untuned": partial(run_ours, cpu_tuning=False),
        "trl": run_trl,
        "ready": get_ready,
    }[job]
    result = run(Workload(**fields | {"picture": tuple(fields["picture"])}), Path(folder), **arguments)
    write_result(Path(folder), result)


if __name__ == "__main__":
    main()
