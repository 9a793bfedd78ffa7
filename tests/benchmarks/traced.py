"""The trainer's real code at the shapes of published models, on the meta device. Nothing here is measured.

    python -m tests.benchmarks.traced [--layers N]

It needs no GPU, weights or network, and takes a few minutes. traced_device.py says what a trace cannot see.
"""

import argparse
from dataclasses import replace

from tests.benchmarks.traced_run import Case, traced_run

THREE_B, EIGHT_B = "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen3-VL-8B-Instruct"
_STEP = {"prompts_per_step": 2, "max_completion_length": 1024, "sampling_batch_size": 16}
_CHECKPOINTED = _STEP | {"gradient_checkpointing": True}
_LORA = _CHECKPOINTED | {"use_peft": True}

QLORA = Case(EIGHT_B, 512, _LORA | {"load_in_4bit": True})
CASES = {
    "Qwen3-VL-8B, QLoRA": QLORA,
    "Qwen2.5-VL-3B, full": Case(THREE_B, 512, _CHECKPOINTED),
    "Qwen2.5-VL-3B, full, large images": Case(THREE_B, 2048, _STEP | {"max_completion_length": 32}),
    "Qwen2.5-VL-3B, LoRA, no checkpointing": Case(
        THREE_B, 512, _STEP | {"use_peft": True, "max_completion_length": 256}
    ),
    "Qwen3-VL-8B, LoRA, 128 replies at once": Case(
        EIGHT_B, 256, _LORA | {"prompts_per_step": 8, "num_generations": 16, "sampling_batch_size": 128}
    ),
    "Qwen3-VL-8B, adamw_bf16, offloaded": Case(
        EIGHT_B, 512, _CHECKPOINTED | {"optim": "adamw_bf16", "offload_optimizer": True}
    ),
    "Qwen3-VL-30B-A3B, LoRA": Case("Qwen/Qwen3-VL-30B-A3B-Instruct", 512, _LORA),
    "Qwen3.5-4B, LoRA": Case("Qwen/Qwen3.5-4B", 512, _LORA | {"max_completion_length": 256}),
}
# One micro-batch of 8 replies of 2,048 tokens. Vision is frozen, so that only the language models are compared.
_COMPARED = _CHECKPOINTED | {"prompts_per_step": 1, "max_completion_length": 2048, "freeze_vision_modules": True}


def peaks(case):
    """The traced peaks of sampling and of the update in GB, in a step after the first."""
    with traced_run(case) as run:
        run.start_optimizer()
        return run.sample().peak_gb, run.update()[1].peak_gb


def costs(layers, **values):
    """The roofline seconds of the update's passes at 3B, and the kernels of a decode step."""
    with traced_run(Case(THREE_B, 512, _COMPARED | {"beta": 0} | values, layers)) as run:
        run.sample()
        return run.update()[0].seconds, run.decode_step.kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="keep only this many layers of each model, at least 4")
    layers = parser.parse_args().layers
    print("Traced on the meta device, not measured. Times are an H100's roofline, without attention and Python.\n")
    full, full_kernels = costs(layers)
    print(
        f"Qwen2.5-VL-3B, 8 replies of 2,048 tokens. Full update: {full:.2f} s. Decode: {full_kernels:,} kernels."
    )
    for rank in (16, 64):
        lora, kernels = costs(layers, use_peft=True, lora_r=rank)
        print(
            f"LoRA of rank {rank}, update: {lora:.2f} s, {lora / full:.2f}x the full one (target: at most 1.15x)"
        )
        print(f"  decode step: {kernels:,} kernels, {kernels / full_kernels:.2f}x (target: at most 1.2x)")
    head, _ = costs(layers, fp32_lm_head=True)
    print(f"fp32 head, update: {head:.2f} s, {head / full - 1:+.1%} (target: at most +15%)\n")
    print("Peak GB, traced and estimated. Targets: QLoRA under 14 GB, and each estimate within 10%.\n")
    print("| Run | Image side | Reply | Sampling, traced | estimate | Update, traced | estimate | Error of peak |")
    print("|---|---|---|---|---|---|---|---|")
    for name, case in CASES.items():
        case = replace(case, layers=layers)
        (sampling, update), estimate = peaks(case), case.estimate()
        sizes = (sampling, estimate.sampling_peak / 1e9, update, estimate.update_peak / 1e9)
        cells = [name, case.image_side, case.settings.max_completion_length, *(f"{size:.1f}" for size in sizes)]
        error = estimate.peak / 1e9 / max(sampling, update) - 1
        print(f"| {' | '.join(map(str, cells))} | {error:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
