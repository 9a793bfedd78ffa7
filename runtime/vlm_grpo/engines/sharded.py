"""The engine for FSDP and DeepSpeed. They only shard; when a pass runs is decided here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from vlm_grpo.config.schema import Settings
from vlm_grpo.engines.base import Engine, Pass
from vlm_grpo.engines.fsdp import FsdpShards
from vlm_grpo.engines.lockstep import Lockstep, Turn
from vlm_grpo.engines.shards import Dtypes, Shards
from vlm_grpo.engines.stand_by import StandBy
from vlm_grpo.engines.stand_in import filled, hollow_copy
from vlm_grpo.learner.optimizer import AnyOptimizer
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.device import Placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.fp32_head import forget_converted_heads
from vlm_grpo.models.policy import Policy
from vlm_grpo.ranks.world import World

Sharder = Callable[[Any, Dtypes], Shards]


class ShardedModel:
    """Takes the adapter's place in a policy, and sends each pass to the gathered stand-in or to the shards."""

    def __init__(self, policy: Policy, placement: Placement, shard: Sharder, turn: Callable[[Pass], None]) -> None:
        self._adapter, self._model, self._turn = policy.adapter, policy.model, turn
        self.stand_in, self.lora = hollow_copy(policy, placement)
        self.shards = shard(policy.model, {name: w.dtype for name, w in self.stand_in.named_parameters()})
        self.is_gathered = False
        self._is_in_pass = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def encode_media(self, _model: Any, kind: str, inputs: Any) -> Any:
        return self._routed(Pass.VISION, lambda model: self._adapter.encode_media(model, kind, inputs))

    def head_inputs(self, _model: Any, last: int, **inputs: Any) -> Tensor:
        kind = Pass.BOTH if any(name.startswith("pixel_") for name in inputs) else Pass.LANGUAGE
        return self._routed(kind, lambda model: self._adapter.head_inputs(model, last, **inputs))

    def head(self, _model: Any) -> Callable[[Tensor], Tensor]:
        # Past the module's hooks: ranks differ in their number of chunks, so the whole pass holds its weight.
        return self._adapter.head(self._model if self._is_in_pass else self.stand_in).forward

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        self._is_in_pass = True
        try:
            yield
        finally:
            self._is_in_pass = False

    @contextmanager
    def gathered(self, head_only: bool) -> Iterator[None]:
        part = self._adapter.head(self.stand_in) if head_only else self.stand_in
        with filled(self.stand_in, part.parameters(), self.shards.weight):
            self.is_gathered = not head_only
            try:
                yield
            finally:
                self.is_gathered = False

    def rest(self) -> None:
        self.shards.rest()
        forget_converted_heads(self._model)

    def _routed(self, kind: Pass, compute: Callable[[Any], Any]) -> Any:
        if self.is_gathered or self._is_in_pass:
            return compute(self.stand_in if self.is_gathered else self._model)
        self._turn(kind)
        with self.in_pass():
            return self.shards.run(partial(compute, self._model))


class ShardedEngine(Engine):
    is_sharded = True

    def __init__(
        self,
        name: str,
        policies: tuple[Policy, Policy | None],
        sharders: tuple[Sharder, Sharder],
        encoder: Encoder,
        placement: Placement,
        settings: Settings,
        world: World,
    ) -> None:
        policy, reference = policies
        self._lockstep, self._stand_by = Lockstep(world, self._idle), StandBy(encoder, settings)
        self.samples_on_shards = not settings.ds3_gather_for_generation and name != "zero2"
        self._is_sampling = False
        if policy.trains_vision:
            policy.model.get_input_embeddings().register_forward_hook(_with_gradient)
        self._models = [ShardedModel(policy, placement, sharders[0], partial(self._wait_for, 0))]
        if reference and reference.model is not policy.model:
            self._models.append(ShardedModel(reference, placement, sharders[1], partial(self._wait_for, 1)))
        ours = _standing_in(policy, self._models[0], settings)
        if reference:
            shares_features = reference.features is policy.features
            reference = _standing_in(reference, self._models[-1], settings)
            reference.features = ours.features if shares_features else reference.features
        super().__init__(ours, reference, settings, world)

    def make_optimizer(self) -> AnyOptimizer:
        return self._models[0].shards.make_optimizer(partial(self._idle, Turn(Pass.LANGUAGE, True, 0)))

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with self._models[0].gathered(head_only=self.samples_on_shards):
            self._is_sampling = True
            try:
                yield
            finally:
                self._is_sampling = False

    @contextmanager
    def answering(self) -> Iterator[None]:
        if not (self._is_sampling and self.samples_on_shards):
            with self._local_passes("sample"):
                yield
            return
        with self._series():
            yield

    @contextmanager
    def scoring(self, policy: Policy) -> Iterator[None]:
        with cast(ShardedModel, policy.adapter).gathered(head_only=True), policy.active(), self._series():
            yield

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with self._series():
            yield

    def backward(self, kind: Pass, loss: Callable[[], Tensor]) -> None:
        self._lockstep.wait_for(Turn(kind, True, 0))
        # The shards take the mean over ranks. A vision pass carries on gradients that are scaled already.
        scale = 1 if kind == Pass.VISION else self.world.size
        with self._models[0].in_pass():
            self._models[0].shards.backward(lambda: loss() * scale)

    def weight(self, name: str) -> Tensor:
        self.world.tick()
        return self._models[0].shards.weight(name)

    def reference_weight(self, name: str) -> Tensor:
        return self._models[1].shards.weight(name)

    def set_reference_weight(self, name: str, value: Tensor) -> None:
        cast(FsdpShards, self._models[1].shards).assign(name, value)

    @contextmanager
    def _series(self) -> Iterator[None]:
        try:
            with self._lockstep.series():
                yield
        finally:
            for model in self._models:
                model.rest()

    def _wait_for(self, model: int, kind: Pass) -> None:
        self._lockstep.wait_for(Turn(kind, False, model))

    def _idle(self, turn: Turn) -> None:
        model, policy = self._models[turn.model], cast(Policy, (self.policy, self.reference)[turn.model])
        loss = partial(self._stand_by.zero_loss, policy, turn.kind)
        # The rank may be about to replay or record the experts of a pass of its own.
        own_routing = policy.routing.paused() if policy.routing else nullcontext()
        with model.in_pass(), torch.set_grad_enabled(turn.with_gradients), own_routing:
            (model.shards.backward if turn.with_gradients else model.shards.run)(loss)


def _standing_in(policy: Policy, model: ShardedModel, settings: Settings) -> Policy:
    adapter = cast(Adapter, model)
    features = FeatureStore(model.stand_in, adapter, settings.vision_cache_mb << 20)
    return replace(policy, model=model.stand_in, lora=model.lora, adapter=adapter, features=features)


def _with_gradient(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    """An image's features would take the backward pass through layers that a row of text leaves out."""
    return embeddings if embeddings.requires_grad else embeddings.detach().requires_grad_().clone()
