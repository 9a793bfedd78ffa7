"""Traced: the activations of one sequence of 32,000 tokens at 7B, on four FSDP2 ranks, whole and split.

    python -m tests.benchmarks.long_sequence

Activations are the memory of an update, less that of the same update on a short sequence. In full training, the
gradients would hide them at the peak, so they are read at the end of the forward pass. With LoRA, it is the peak.
"""

from dataclasses import replace

from tests.benchmarks.host_work import keep_groups_here, sampled_group
from tests.benchmarks.traced_run import Case, traced_run

RANKS, TOKENS = 4, 32_000
_VALUES = {"engine": "fsdp", "nproc_per_node": RANKS, "prompts_per_step": 1, "beta": 0}
_VALUES |= {"per_device_train_batch_size": 1, "freeze_vision_modules": True}


def case_of(size, layers=None, **values):
    values = _VALUES | {"sequence_parallel_size": size} | values
    case = Case("Qwen/Qwen2.5-VL-7B-Instruct", 1400, values, layers)
    return replace(case, values=values | {"max_completion_length": TOKENS - len(case.prompt(case.family()))})


def activations_gb(case):
    with traced_run(case, RANKS) as run:
        learner, loss, sizes = run.learner, run.learner._loss, []
        keep_groups_here(learner)

        def measured_loss(*arguments):
            value = loss(*arguments)
            sizes.append(run.meter.live / 1e9)
            return value

        learner._loss = measured_loss
        long = sampled_group(run, 0, run.settings.max_completion_length, count=1)
        small_image = replace(case, image_side=56).prompt(case.family(), 1)
        for group in (replace(sampled_group(run, 0, 8, count=1), prompt=small_image), long):
            with run.meter.measuring() as cost:
                learner.accumulate_gradients([group])
            sizes[-1] = cost.peak_gb if run.settings.use_peft else sizes[-1]
        return sizes[1] - sizes[0]


def main():
    for use_peft in (False, True):
        for checkpointing in (False, True):
            values = {"use_peft": use_peft, "gradient_checkpointing": checkpointing}
            whole, split = (activations_gb(case_of(size, **values)) for size in (1, RANKS))
            print(f"{values}: {whole:.1f} GB whole, {split:.1f} GB split, {split / whole:.0%}", flush=True)


if __name__ == "__main__":
    main()
