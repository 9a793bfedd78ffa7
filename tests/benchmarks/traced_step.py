"""An estimate of a step of the 7B recipe on eight H100s, by phase. Nothing here is measured.

    python -m tests.benchmarks.traced_step

The learner's phases are traced on one rank under FSDP2. Communication is added to the kernels' time, as if nothing
overlapped. vLLM cannot be traced, so sampling is `plan`'s arithmetic.
"""

from dataclasses import replace
from unittest.mock import patch

from vlm_grpo.config.engine_plan import EnginePlan
from vlm_grpo.tools.plan import cost
from vlm_grpo.training.memory.estimate import Hardware, MemoryEstimator
from vlm_grpo.training.memory.shapes import ModelShape, RowShape

from tests.benchmarks.host_work import keep_groups_here, recipe_case, sampled_group
from tests.benchmarks.traced_device import BANDWIDTH, HALF_RATE
from tests.benchmarks.traced_run import traced_run

# EasyR1's 2,000 tokens per second and GPU, for 120 s, are 750 tokens per sequence.
RANKS, IMAGE_SIDE, REPLY_TOKENS = 8, 504, 300
PEER_LINK, HOST_LINK = 300e9, 25e9  # bytes per second


def learner_seconds(case):
    """Traces one update, and multiplies by the step's updates. Returns (kernels, communication) by phase."""
    with traced_run(case, RANKS) as run:
        learner, updates = run.learner, run.settings.updates_per_pass
        groups = [sampled_group(run, row, REPLY_TOKENS) for row in range(len(run.prompts) // updates // RANKS)]
        keep_groups_here(learner)
        run.start_optimizer()
        phases = {
            "reference": (updates, lambda: learner.score_with_reference(groups)),
            "old": (updates - 1, lambda: learner.score_with_old_policy(groups)),
            "update": (updates, lambda: learner.accumulate_gradients(groups)),
            "optimizer": (updates, lambda: learner.apply_gradients(1e-6)),
            "sync": (1, lambda: sum(1 for _ in learner.engine.merged_weights())),
        }
        seconds = {}
        for name, (count, work) in phases.items():
            with run.meter.measuring() as one:
                work()
            # The recipe offloads the reference's shards and the two moments.
            moments = 2 * 8 * learner.policy.model.num_parameters() / RANKS
            with_host = {"reference": one.received / (RANKS - 1), "optimizer": moments}.get(name, 0)
            seconds[name] = (count * one.seconds, count * (one.received / PEER_LINK + with_host / HOST_LINK))
        return seconds


def sampling_seconds(case):
    """The longest reply is taken to reach the limit."""
    family, settings, hardware = case.family(), case.settings, Hardware(80, bf16=True)
    row = RowShape.of(case.prompt(family), family)
    estimator = MemoryEstimator(ModelShape(family), row, 1, EnginePlan("fsdp"), RANKS)
    h100 = {"_OPERATIONS": HALF_RATE, "_BANDWIDTH": BANDWIDTH, "_PEER_LINK": PEER_LINK}
    with patch.multiple(cost, **h100, _MEAN_REPLY=REPLY_TOKENS / settings.max_completion_length):
        return cost.sampling_seconds(estimator, settings, hardware, estimator.estimate(settings, hardware))


def main():
    case = replace(recipe_case("geometry3k-grpo"), image_side=IMAGE_SIDE)
    phases = {"sample": (sampling_seconds(case), 0.0)} | learner_seconds(case)
    for name, (kernels, communication) in phases.items():
        print(f"{name}: {kernels:.1f} s of kernels, {communication:.1f} s of communication")
    print(f"step: {sum(map(sum, phases.values())):.0f} s")


if __name__ == "__main__":
    main()
