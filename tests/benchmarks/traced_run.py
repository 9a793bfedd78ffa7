"""One training step of a published model on the meta device, through `load_learner` and `BuiltinSampler`."""

import copy
import gc
import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers import AutoConfig
from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.config.engine_plan import EnginePlan, plan_engine
from vlm_grpo.generation.builtin.decode_cache import key_dtype
from vlm_grpo.generation.builtin.graph_runner import CudaGraphs
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.generation.sampler import Request
from vlm_grpo.models.device import Placement
from vlm_grpo.models.encoding import EncodedMedia, Prompt, probe
from vlm_grpo.models.families.registry import family_for
from vlm_grpo.models.group import Completion, Group
from vlm_grpo.models.loading import make_policy
from vlm_grpo.models.source import ModelSource
from vlm_grpo.models.varlen_kernels import torch_kernel
from vlm_grpo.tools.plan.published import PUBLISHED
from vlm_grpo.training.memory.estimate import Hardware, MemoryEstimator
from vlm_grpo.training.memory.shapes import ModelShape, RowShape, patch_area
from vlm_grpo.training.model_setup import load_learner

from tests.benchmarks.simulated_ranks import one_rank_among
from tests.benchmarks.traced_device import META, Cost, tracing
from tests.support.running import settings_of

TEXT_TOKENS = 128
_END_ID = 0  # every sampled token is 1, so each reply reaches the length limit


@dataclass(frozen=True)
class Case:
    model: str  # a Qwen or GLM model of the table
    image_side: int
    values: dict
    layers: int | None = None  # keep only this many layers of the language model and of the tower

    @property
    def settings(self):
        return settings_of(model_name_or_path=self.model, **self.values)

    def family(self):
        values = copy.deepcopy(PUBLISHED[self.model])
        if self.layers:
            values["text_config"]["num_hidden_layers"] = values["vision_config"]["depth"] = self.layers
            if "deepstack_visual_indexes" in values["vision_config"]:
                values["vision_config"]["deepstack_visual_indexes"] = [0, 1, 2]
        config = AutoConfig.for_model(**values)
        config.image_token_id, config.video_token_id = 2, 3
        return family_for(config)

    def prompt(self, family, number=0):
        vision = family.config.vision_config
        side = math.ceil(self.image_side / vision.patch_size / 2) * 2
        ids = torch.tensor([[1] * 8 + [2] * (side * side // 4) + [1] * (TEXT_TOKENS - 8)])
        pixels = {
            "pixel_values": torch.zeros(()).expand(side * side, patch_area(vision)),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == 2).int()}
        return Prompt(probe("?"), inputs | pixels, (EncodedMedia("image", str(number), pixels),))

    def estimate(self, device_gb=1000):
        family = self.family()
        estimator = MemoryEstimator(
            ModelShape(family), RowShape.of(self.prompt(family), family), 1, EnginePlan(), 1
        )
        return estimator.estimate(self.settings, Hardware(device_gb, bf16=True))


class _Graphs(CudaGraphs):
    """Runs the step once. A replay allocates nothing, so it is skipped."""

    def __init__(self, run, device, report, _replays):
        super().__init__(device, report)
        self._run = run

    def _replayed(self, step):
        with self._run.meter.measuring() as self._run.decode_step:
            step()
        while True:
            yield


class TracedRun:
    def __init__(self, case, meter, world):
        self.meter, self.settings, self.decode_step = meter, case.settings, Cost()
        family = case.family()
        self._encoder = SimpleNamespace(family=family, end_ids=(_END_ID,), reply_text=lambda _: "")
        self._encoder.encode = lambda _: self.prompts[0]
        source = ModelSource(case.model, (), {}, family, None, {}, False)
        placement = Placement(META, torch.bfloat16, None, torch_kernel)
        plan = plan_engine(self.settings, world.size, print) if world else None
        self.learner, _ = load_learner(self.settings, source, self._encoder, placement, plan=plan, world=world)
        self.prompts = [case.prompt(family, number) for number in range(self.settings.prompts_per_step)]
        gc.collect()

    def start_optimizer(self):
        """Adam's moments appear at the end of the first step, so the second step needs the most memory."""
        self.learner.apply_gradients(1e-6)

    def sample(self):
        with patch("vlm_grpo.generation.builtin.sampler.graph_runner_for", partial(_Graphs, self)):
            sampler = BuiltinSampler(self.learner.policy, self._encoder, SamplingConfig.of(self.settings))
        requests = [Request(prompt, self.settings.num_generations, None) for prompt in self.prompts]
        with self.meter.measuring() as cost:
            groups = sampler.sample(requests, 0)
        assert {len(one.token_ids) for group in groups for one in group.completions} == {self._reply}
        return cost

    def update(self):
        """The cost of the forward and backward passes, and that of the learner's complete part of a step."""
        length, count = self._reply, self.settings.num_generations
        reply = partial(Completion, [1] * length, [True] * length, [0.0] * length, False, 0, advantage=1.0)
        groups = [Group(prompt, [reply() for _ in range(count)]) for prompt in self.prompts]
        with self.meter.measuring() as complete:
            self.learner.score_with_reference(groups)
            with self.meter.measuring() as passes:
                self.learner.accumulate_gradients(groups)
            self.learner.apply_gradients(1e-6)
        return passes, complete

    @property
    def _reply(self):
        return self.settings.max_completion_length


def _without_files(source, dtype, **options):
    with META:
        model = source.family.auto_class.from_config(copy.deepcopy(source.family.config), dtype=dtype)
    return model, {"missing_keys": [], "mismatched_keys": []}


def _on_meta(config, model, encoder, placement):
    return make_policy(config, model, encoder, replace(placement, device=META))


def _to_meta(weight, dtype, *_):
    weight.data = weight.data.to(dtype)


def _key_dtype_on_cuda(dtype, _device):
    return key_dtype(dtype, torch.device("cuda"))


@contextmanager
def traced_run(case, ranks=1, with_meter=True):
    """With several ranks, this is rank 0 under FSDP2."""
    with ExitStack() as stack:
        world = stack.enter_context(one_rank_among(ranks)) if ranks > 1 else None
        stack.enter_context(patch("vlm_grpo.models.loading._is_stored_as_used", lambda *_: False))
        stack.enter_context(patch("vlm_grpo.distributed.fsdp._read_own_rows", _to_meta))
        stack.enter_context(patch("vlm_grpo.training.model_setup.make_policy", _on_meta))
        stack.enter_context(patch("vlm_grpo.models.loading._from_pretrained", _without_files))
        stack.enter_context(patch("vlm_grpo.training.model_setup.load_unused_tensors", lambda *_: {}))
        stack.enter_context(patch("vlm_grpo.training.model_setup.fingerprint", lambda *_: ""))
        for module in ("decode_cache", "batch_size"):
            stack.enter_context(patch(f"vlm_grpo.generation.builtin.{module}.key_dtype", _key_dtype_on_cuda))
        yield TracedRun(case, stack.enter_context(tracing()) if with_meter else None, world)
