"""Simulated: one rank among 8 and among 64, with the 7B and 35B recipes at their real batch sizes.

    python -m tests.benchmarks.host_work

The learner is the trainer's own, sharded by FSDP2 on the fake process group and the meta device. For the host's
time, each pass packs its row and then gets random log-probs. FSDP2's bytes come from traced passes.
Nothing here measures the sampler, images, the launching of the model's kernels or the network.
"""

import json
import time
import tracemalloc
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vlm_grpo.core.console import Console
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.distributed.engine import Pass
from vlm_grpo.distributed.fsdp import FsdpShards, ShardOptimizer
from vlm_grpo.distributed.optimizer import Update
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.group import Completion, Group, completions_of
from vlm_grpo.models.logprobs import TokenScores, _segment
from vlm_grpo.resolver.resolve import resolve
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout import moving
from vlm_grpo.rollout.metrics import rollout_metrics
from vlm_grpo.rollout.owners import Owners
from vlm_grpo.rollout.records import group_record
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.worker import RolloutTask
from vlm_grpo.training.learner.advantages import gap_metrics
from vlm_grpo.training.learner.step import prepare_rollout, update_on_rollout

from tests.benchmarks.traced_run import Case, traced_run

REPLY_TOKENS, IMAGE_SIDE = 2048, 560


def recipe_case(recipe):
    """The meta device has no host to offload to."""
    model = resolve(["--recipe", recipe]).settings.model_name_or_path
    values = {"recipe": recipe, "fsdp_reference_offload": False, "offload_optimizer": False}
    return Case(model, IMAGE_SIDE, values | {"data_file_paths": "rows.jsonl", "reward_funcs": "accuracy"})


def sampled_group(run, number, length, count=None):
    count, prompt = count or run.settings.num_generations, replace(run.prompts[number])
    tokens, logprobs = torch.randint(4, 150_000, (count, length)), -torch.rand(count, length) / 10
    replies = [
        Completion(ids, [True] * length, row, True, 0, "word " * length, Score(n % 2, {"a": n % 2}), advantage=1.0)
        for n, (ids, row) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    ]
    group = Group(prompt, replies)
    if run.settings.routing_replay:
        text = run.learner.policy.model.config.get_text_config()
        shape = (text.num_hidden_layers, text.num_experts_per_tok)
        group.prompt_experts = torch.zeros(len(prompt), *shape, dtype=torch.int16)
        for reply in replies:
            reply.experts = torch.zeros(length - 1, *shape, dtype=torch.int16)
    return group


class HostStep:
    def __init__(self, run):
        self.run, self.passes, self.moved, self._aside = run, Counter(), 0, 0.0
        ranks = run.learner.engine.world.size
        self._own = [sampled_group(run, row, REPLY_TOKENS) for row in range(0, len(run.prompts), ranks)]

    def seconds(self):
        learner, settings = self.run.learner, self.run.settings
        tasks = [RolloutTask(row, settings.num_generations, ()) for row in range(settings.prompts_per_step)]
        sampler, rows = SimpleNamespace(rollout=lambda *_: self._own), [one.example for one in self.run.prompts]
        worker = DistributedRolloutWorker(sampler, rows, learner.engine.mesh, nullcontext, Console(), False)
        with ExitStack() as stack:
            for replacement in self._replacements():
                stack.enter_context(replacement)
            start = time.perf_counter()
            groups = worker.rollout(tasks, 0, 0, Stopwatch())
            rollout_metrics(groups)
            prepare_rollout(learner, groups, Stopwatch())
            update_on_rollout(learner, groups, 0.0, StopRequest())
            gap_metrics(groups, learner.owners)
            for group in self._own:
                group_record(group, with_experts=False)
            return time.perf_counter() - start - self._aside

    def _replacements(self):
        send = moving.WorkSplitter._send_replies

        def send_and_receive(splitter, groups, moved):
            """The other ranks send replies like this rank's."""
            send(splitter, groups, moved)
            start, parts = time.perf_counter(), [part for part in moved if part.rank == 0]
            message = moving._packed({one.index: moving._only(self._own[0], one.numbers) for one in parts})
            self._aside += time.perf_counter() - start
            self.moved += len(message)
            return moving._unpacked(message)

        def return_values(splitter, groups, moved, found):
            for part in (part for part in moved if groups[part.index].owner == 0):
                found |= {(part.index, number): [-0.1] * REPLY_TOKENS for number in part.numbers}
                self.moved += 4 * REPLY_TOKENS * len(part.numbers)

        def by_group(owners, groups, value_of):
            owners.mesh.world.gather([value_of(group) for group in owners.own(groups) or self._own[:1]])
            return [value_of(self._own[0])] * len(groups)

        def scores(policy, batch, *_):
            self.passes[torch.is_grad_enabled()] += 1
            policy.pack([_segment(policy, group) for group in batch])
            if not torch.is_grad_enabled():
                policy.runner._wait_for(Pass.LANGUAGE)
            return TokenScores(-torch.rand(len(completions_of(batch)), REPLY_TOKENS) / 10, None)

        return [
            patch("vlm_grpo.training.learner.learner.token_scores", scores),
            patch.multiple(moving.WorkSplitter, _send_replies=send_and_receive, _return_values=return_values),
            patch.multiple(FsdpShards, backward=lambda _, loss: loss(), reshard=lambda _: None),
            patch.object(FsdpShards, "weight", lambda shards, name: _like(shards._weights[name])),
            patch.object(Owners, "by_group", by_group),
            patch.object(FeatureStore, "missing", lambda *_: []),
            patch.object(ShardOptimizer, "step", lambda *_: Update(1.0, 1.0)),
        ]


def _like(weight):
    return torch.empty(weight.shape, dtype=torch.bfloat16, device="meta")


def keep_groups_here(learner):
    learner._splitter = SimpleNamespace(run=lambda groups, work: work(lambda: groups))


def fsdp_bytes(case, ranks):
    """What a rank receives in a pass of the language model, without and with gradients."""
    with traced_run(case, ranks) as run:
        groups, learner = [sampled_group(run, 0, 16, count=1)], run.learner
        keep_groups_here(learner)
        groups[0].prompt = replace(run.prompts[0], inputs=_without_image(run.prompts[0].inputs), media=())
        groups[0].completions[0].reference_logprobs = [0.0] * 16
        with run.meter.measuring() as scoring:
            learner.score_with_old_policy(groups)
        with run.meter.measuring() as update:
            learner.accumulate_gradients(groups)
        return {False: scoring.received, True: update.received}


def _without_image(inputs):
    ids = torch.ones_like(inputs["input_ids"])
    return {"input_ids": ids, "mm_token_type_ids": torch.zeros_like(ids)}


def figures(case, ranks):
    with traced_run(case, ranks, with_meter=False) as run:
        tracemalloc.start()
        HostStep(run).seconds()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        run.learner.engine.world.received, step = 0, HostStep(run)
        seconds, received = step.seconds(), run.learner.engine.world.received
    per_pass = fsdp_bytes(case, ranks)
    return {
        "host_seconds": round(seconds, 2),
        "python_peak_mb": round(peak / 1e6),
        "passes": step.passes.total(),
        "values_kb": round(received / 1e3),
        "moved_mb": round(step.moved / 1e6, 1),
        "fsdp_gb": round(sum(count * per_pass[kind] for kind, count in step.passes.items()) / 1e9),
    }


def main():
    for recipe in ("geometry3k-grpo", "qwen3.5-35b-mixed"):
        for ranks in (8, 64):
            print(
                json.dumps({"recipe": recipe, "ranks": ranks, **figures(recipe_case(recipe), ranks)}), flush=True
            )


if __name__ == "__main__":
    main()
