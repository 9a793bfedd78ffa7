"""Simulated: what one rank among many does with a step's replies, at the recipes' real batch sizes.

python -m tests.benchmarks.host_work

The code that shares scores, computes advantages, plans micro-batches, computes the loss and compacts the saved
rollouts is the trainer's own. The sampler and the model are replaced by random numbers, and every other rank
sends a copy of this rank's messages. So nothing here measures images, vLLM, sharding or the network.
"""

import json
import time
import tracemalloc
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vlm_grpo.config.components import LearnerConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.optimizer import Update
from vlm_grpo.distributed.process_group import ProcessGroupWorld
from vlm_grpo.models.encoding import Prompt, probe
from vlm_grpo.models.group import Completion, Group, completions_of
from vlm_grpo.resolver.resolve import resolve
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout.compact import compacted
from vlm_grpo.rollout.metrics import rollout_metrics
from vlm_grpo.rollout.moving import WorkSplitter
from vlm_grpo.rollout.records import group_record
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.worker import RolloutTask
from vlm_grpo.training.learner import learner as learning
from vlm_grpo.training.learner.advantages import gap_metrics
from vlm_grpo.training.learner.step import prepare_rollout, update_on_rollout

PROMPT_TOKENS, REPLY_TOKENS = 600, 2048


class EchoingWorld(ProcessGroupWorld):
    def __init__(self, size):
        self.rank, self.size, self.received = 0, size, 0

    def _gather_bytes(self, own, length):
        self.received += length * (self.size - 1)
        return [own.ljust(length)] * self.size


def sampled_group(count):
    prompt = Prompt(probe("?"), {"input_ids": torch.ones(1, PROMPT_TOKENS, dtype=torch.long)}, ())
    tokens, logprobs = torch.randint(150_000, (count, REPLY_TOKENS)), -torch.rand(count, REPLY_TOKENS) / 10
    replies = [
        Completion(ids, [True] * REPLY_TOKENS, row, True, 0, "word " * REPLY_TOKENS, Score(n % 2, {"a": n % 2}))
        for n, (ids, row) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    ]
    return Group(prompt, replies)


def random_scores(policy, batch, *_):
    return SimpleNamespace(logprobs=-torch.rand(len(completions_of(batch)), REPLY_TOKENS) / 10, entropies=None)


def step(settings, ranks):
    mesh, nothing = Mesh.replicated(EchoingWorld(ranks)), lambda *_: nullcontext()
    policy = MagicMock(trains_vision=False, shares_prompt=True, shares_media=False)
    optimizer = SimpleNamespace(zero_grad=lambda: None, step=lambda rate: Update(1.0, 1.0))
    engine = SimpleNamespace(policy=policy, mesh=mesh, scoring=nothing, accumulating=nothing)
    engine.backward, engine.make_optimizer = lambda kind, loss: loss(), lambda: optimizer
    reference = policy if settings.beta else None
    learner = learning.Learner(engine, reference, LearnerConfig.of(settings), WorkSplitter(mesh, None))
    tasks = [RolloutTask(row, settings.num_generations, ()) for row in range(settings.prompts_per_step)]
    own = [sampled_group(task.count) for task in tasks[::ranks]]
    sampler = SimpleNamespace(rollout=lambda *_: own)
    worker = DistributedRolloutWorker(sampler, [], mesh, nullcontext, Console(), sends_replies=False)

    start = time.perf_counter()
    with patch.multiple(learning, token_scores=random_scores, replayed_routing=nothing):
        groups = worker.rollout(tasks, 0, 0, Stopwatch())
        rollout_metrics(groups)
        prepare_rollout(learner, groups, Stopwatch())
        update_on_rollout(learner, groups, 0.0, StopRequest())
    gap_metrics(groups, learner.owners)
    records = [group_record(group, with_experts=False) for group in own]
    trained = time.perf_counter()
    compacted(records, 0)
    return {
        "seconds": round(trained - start, 2),
        "seconds_in_background": round(time.perf_counter() - trained, 2),
        "kb_received": round(mesh.world.received / 1e3),
    }


def main():
    # An update of the 35B recipe has 32 groups. On more ranks they are split and moved, which is not simulated.
    for recipe, sizes in {"geometry3k-grpo": (8, 64), "qwen3.5-35b-mixed": (8, 32)}.items():
        settings = resolve(["--recipe", recipe]).settings
        for ranks in sizes:
            tracemalloc.start()
            step(settings, ranks)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            figures = step(settings, ranks) | {"python_peak_mb": round(peak / 1e6)}
            print(json.dumps({"recipe": recipe, "ranks": ranks, **figures}), flush=True)


if __name__ == "__main__":
    main()
