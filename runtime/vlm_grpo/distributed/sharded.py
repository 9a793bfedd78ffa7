"""The engine and the runner for FSDP2 and DeepSpeed.

Those libraries do the sharding. This module decides when each pass runs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from vlm_grpo.config.components import EngineConfig
from vlm_grpo.distributed.engine import Engine, Pass
from vlm_grpo.distributed.expert_parallel import require_same_logits
from vlm_grpo.distributed.fsdp import FsdpShards
from vlm_grpo.distributed.inference_copy import InferenceCopy
from vlm_grpo.distributed.lockstep import CollectivePass, DummyBatch, Lockstep
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.optimizer import AnyOptimizer
from vlm_grpo.distributed.shards import Dtypes, Shards
from vlm_grpo.models.device import Placement
from vlm_grpo.models.encoding import EncodedMedia, Encoder
from vlm_grpo.models.families.base import Features
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.fp32_head import forget_converted_heads
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.runner import ModelRunner
from vlm_grpo.models.sequence_parallel import Team, split_rows_in

Sharder = Callable[[Any, Dtypes], Shards]


class ShardedRunner(ModelRunner):
    """Runs each pass on the shards, or on the inference copy while its weights are gathered.

    The attribute `model` is the inference copy.
    """

    def __init__(
        self, policy: Policy, placement: Placement, shard: Sharder, wait_for: Callable[[Pass], None]
    ) -> None:
        self.copy = InferenceCopy(policy, placement)
        super().__init__(self.copy.model, policy.family)
        self._sharded_model, self._wait_for = policy.model, wait_for
        self.shards = shard(policy.model, {name: w.dtype for name, w in self.model.named_parameters()})
        self._is_gathered = self._is_in_pass = False

    def encode_media(self, kind: str, inputs: Mapping[str, Tensor]) -> Features:
        return self._run(Pass.VISION, lambda model: self.family.encode_media(model, kind, inputs))

    def head_inputs(self, last: int, **inputs: Any) -> Tensor:
        kind = Pass.BOTH if any(name.startswith("pixel_") for name in inputs) else Pass.LANGUAGE
        return self._run(kind, lambda model: self.family.head_inputs(model, last, **inputs))

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        if not self._is_in_pass:
            return super().head
        # Ranks call the head different numbers of times, so this bypasses the head's hooks. The head's weight
        # stays gathered for the entire pass.
        return self.family.head(self._sharded_model).forward

    def weight(self, name: str) -> Tensor:
        return self.shards.weight(name)

    def set_weight(self, name: str, value: Tensor) -> None:
        """Only for a frozen model, which FSDP shards under every engine."""
        assert isinstance(self.shards, FsdpShards)
        self.shards.assign(name, value)

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        self._is_in_pass = True
        try:
            yield
        finally:
            self._is_in_pass = False

    @contextmanager
    def gathered(self, head_only: bool) -> Iterator[None]:
        with self.copy.gathered(self.family.head(self.model) if head_only else self.model, self.shards.weight):
            self._is_gathered = not head_only
            try:
                yield
            finally:
                self._is_gathered = False

    def reshard(self) -> None:
        self.shards.reshard()
        forget_converted_heads(self._sharded_model)

    def _run(self, kind: Pass, compute: Callable[[Any], Any]) -> Any:
        if self._is_gathered or self._is_in_pass:
            return compute(self.model if self._is_gathered else self._sharded_model)
        self._wait_for(kind)
        with self.in_pass():
            return self.shards.run(partial(compute, self._sharded_model))


class ShardedEngine(Engine):
    is_sharded = True

    def __init__(
        self,
        policy: Policy,
        config: EngineConfig,
        mesh: Mesh,
        *,
        shard_policy: Sharder,
        shard_frozen: Sharder,
        encoder: Encoder,
        placement: Placement,
        samples_on_shards: bool,
    ) -> None:
        self._lockstep, self._dummy = Lockstep(mesh.world, self._run_dummy_pass), DummyBatch(encoder)
        self._placement, self._shard_frozen = placement, shard_frozen
        self.samples_on_shards, self._is_sampling = samples_on_shards, False
        # Each key is the unsharded object that its value replaces. If two models shared a runner or a feature
        # store, they also share its replacement.
        self._runners: dict[ModelRunner, ShardedRunner] = {}
        self._features: dict[FeatureStore, FeatureStore] = {}
        self._models: list[Policy] = []  # one per runner. Ranks identify a model by its index here
        self._own_dummies: dict[int, DummyBatch] = {}  # of the models that have their own encoder
        self._team = None
        if mesh.sequence_size > 1:
            ranks = mesh.sequence_mesh(placement.device.type)
            self._team = Team(ranks.get_group(), ranks.get_local_rank(), ranks.size(), placement.device)
        if policy.trains_vision:
            policy.model.get_input_embeddings().register_forward_hook(_with_gradient)
        super().__init__(policy, config, mesh)
        self.policy = self._place(policy, shard_policy)
        self._runner = _runner_of(self.policy)

    def add_frozen(self, model: Policy, encoder: Encoder | None = None) -> Policy:
        if encoder:
            self._own_dummies[len(self._models)] = DummyBatch(encoder)
        return self._place(model, self._shard_frozen)

    def make_optimizer(self) -> AnyOptimizer:
        dummy_backward = partial(self._run_dummy_pass, CollectivePass(Pass.LANGUAGE, True, 0))
        return self._runner.shards.make_optimizer(dummy_backward)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with self._runner.gathered(head_only=self.samples_on_shards):
            self._is_sampling = True
            try:
                yield
            finally:
                self._is_sampling = False

    @contextmanager
    def sampling_batch(self) -> Iterator[None]:
        with self._series() if self._is_sampling and self.samples_on_shards else self._local_passes("sample"):
            yield

    @contextmanager
    def scoring(self, policy: Policy) -> Iterator[None]:
        with _runner_of(policy).gathered(head_only=True), policy.active(), self._series():
            yield

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with self._series():
            yield

    def expect(self, policy: Policy, passes: Sequence[tuple[Pass, bool]]) -> None:
        # With frozen vision, the reference uses the policy's features, and so the policy's vision modules.
        own, of_vision = self._number_of(policy.runner), self._number_of(policy.features.runner)
        self._lockstep.expect(
            CollectivePass(kind, with_gradients, of_vision if kind == Pass.VISION else own)
            for kind, with_gradients in passes
        )

    def dummy_media(self, policy: Policy) -> EncodedMedia:
        return self._dummy_of(self._number_of(policy.features.runner)).prompt(True).media[0]

    def backward(self, kind: Pass, loss: Callable[[], Tensor]) -> None:
        self._lockstep.wait_for(CollectivePass(kind, True, 0))
        # The engines average gradients over the data ranks, so the loss is scaled to get their sum. A vision pass
        # starts from gradients that are already scaled.
        scale = 1 if kind == Pass.VISION else self.mesh.data_size
        with self._runner.in_pass():
            self._runner.shards.backward(lambda: loss() * scale)

    def weight(self, name: str) -> Tensor:
        self.world.tick()
        return super().weight(name)

    def _place(self, model: Policy, shard: Sharder) -> Policy:
        if is_new := model.runner not in self._runners:
            if self._team:
                split_rows_in(model.model)
            wait_for = partial(self._wait_for, len(self._models))
            self._runners[model.runner] = ShardedRunner(model, self._placement, shard, wait_for)
        runner = self._runners[model.runner]
        features = self._features.setdefault(model.features, FeatureStore(runner, model.features.cache_bytes))
        placed = replace(model, runner=runner, lora=runner.copy.lora, features=features, team=self._team)
        if is_new:
            self._models.append(placed)
            if isinstance(runner.shards, FsdpShards) and runner.shards.experts:
                prompt = self._dummy_of(len(self._models) - 1).prompt(False)
                require_same_logits(self, placed, runner.shards.experts, prompt)
        return placed

    def _number_of(self, runner: ModelRunner) -> int:
        return [one.runner for one in self._models].index(runner)

    def _dummy_of(self, model: int) -> DummyBatch:
        return self._own_dummies.get(model, self._dummy)

    @contextmanager
    def _series(self) -> Iterator[None]:
        try:
            with self._lockstep.series():
                yield
        finally:
            for runner in self._runners.values():
                runner.reshard()

    def _wait_for(self, model: int, kind: Pass) -> None:
        self._lockstep.wait_for(CollectivePass(kind, False, model))

    def _run_dummy_pass(self, wanted: CollectivePass) -> None:
        policy = self._models[wanted.model]
        dummy = self._dummy_of(wanted.model)
        runner, loss = _runner_of(policy), partial(dummy.zero_loss, policy, wanted.kind)
        # This rank may be about to replay or record the experts of a real pass.
        own_routing = policy.routing.paused() if policy.routing else nullcontext()
        with runner.in_pass(), torch.set_grad_enabled(wanted.with_gradients), own_routing:
            (runner.shards.backward if wanted.with_gradients else runner.shards.run)(loss)


def _runner_of(policy: Policy) -> ShardedRunner:
    return cast(ShardedRunner, policy.runner)


def _with_gradient(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    """Makes the backward pass of a text row reach the same layers as that of a row with an image."""
    return embeddings if embeddings.requires_grad else embeddings.detach().requires_grad_().clone()
