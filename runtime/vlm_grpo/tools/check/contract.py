"""Checks a model family's code against the model's own forward pass, on generated images."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.config.components import DeviceConfig, SamplingConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import InputError, describe, excerpt
from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.generation.sampler import Request
from vlm_grpo.models.device import choose_placement
from vlm_grpo.models.encoding import Prompt, probe
from vlm_grpo.models.families.generic import GenericFamily
from vlm_grpo.models.group import Group, completions_of
from vlm_grpo.training.learner.learner import Learner
from vlm_grpo.training.model_setup import load_learner, open_model
from vlm_grpo.training.preflight.scan import ImageSizes

_GROUP = 3
_LOGPROB_TOLERANCE = 5e-4
_GRADIENT_TOLERANCE = 1e-4
_SENTENCE = "Keep it short."
_REPLY = "<think>2+1</think><answer>3</answer>"
_SIZES = ((112, 84), (56, 140), (84, 84))


@dataclass(frozen=True)
class Clause:
    name: str
    holds: bool
    evidence: str


def check_contract(settings: Settings, report: Callable[[Clause], None]) -> list[Clause]:
    model = _ModelChecks(settings)
    checks = {
        "measured = encoded": model.measured_equals_encoded,
        "system prompts show": model.system_prompts_show,
        "observations show": model.observations_show,
        "replies reach rewards": model.replies_reach_rewards,
        "alone = batched": model.alone_equals_batched,
        "sampler = plain": model.sampler_equals_plain,
        "fast = plain": model.fast_equals_plain,
    }
    if model.encoder.family.media_kinds:
        checks |= {"the image matters": model.image_matters, "frozen stays frozen": model.frozen_stays_frozen}
    clauses = []
    for name, check in checks.items():
        try:
            clauses.append(Clause(name, *check()))
        except InputError as error:
            clauses.append(Clause(name, False, error.findings[0].message))
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            clauses.append(Clause(name, False, f"the check raised {describe(error, 300)}"))
        report(clauses[-1])
    return clauses


def noise_image(size: tuple[int, int], seed: int) -> Media:
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks).resize(size).save(file, "png")
    return Media(file.getvalue())


class _ModelChecks:
    def __init__(self, settings: Settings) -> None:
        fixed = {
            "bf16": False,
            "beta": 0,
            "use_peft": False,
            "load_in_4bit": False,
            "routing_replay": False,
            "num_generations": _GROUP,
            "max_completion_length": 5,
        }
        freezes = {name: False for name in Settings.model_fields if name.startswith("freeze_")}
        self.settings = settings.with_values(**fixed, **freezes, per_device_train_batch_size=3 * _GROUP)
        self.source, self.encoder = open_model(self.settings)
        torch.backends.cudnn.allow_tf32 = False

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [self.encoder.encode(example) for example in self._examples(seed=0)]

    @cached_property
    def groups(self) -> list[Group]:
        return self._sample(self._load(), range(len(self.prompts)))

    @cached_property
    def plain(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The log-probs and gradients to compare against: from the model's own logits, one reply at a time."""
        learner = self._load(share_prompt=False, per_device_train_batch_size=1)
        learner.policy.runner.family = GenericFamily(self.encoder.family.config)
        return _logprobs_and_gradients(learner, self.groups)

    def measured_equals_encoded(self) -> tuple[bool, str]:
        measured = [self.encoder.measure(p.example, ImageSizes().of(p.example)) for p in self.prompts]
        encoded = [len(prompt) for prompt in self.prompts]
        holds = measured == encoded
        result = "OK: they are equal" if holds else "they must be equal"
        return holds, (
            f"the measured prompt lengths are {measured}, and the encoded lengths are {encoded} ({result})"
        )

    def system_prompts_show(self) -> tuple[bool, str]:
        question = self._examples(seed=0)[1]
        with_system = replace(question, messages=(Message("system", (_SENTENCE,)), *question.messages))
        return _appears_as_plain_text(self.encoder.render(with_system), self.encoder.render(question))

    def observations_show(self) -> tuple[bool, str]:
        example = self._examples(seed=0)[1]
        observation = self.encoder.encode_observation(example, [Message("user", (*example.media, _SENTENCE))])
        text = self.encoder.tokenizer.decode(observation.token_ids, skip_special_tokens=True)
        return _appears_as_plain_text(text, self.encoder.render(example))

    def replies_reach_rewards(self) -> tuple[bool, str]:
        """A reply with tags must decode to the same text, whichever end token follows it."""
        tokens, end_ids = self.encoder.replies.stopped(self.encoder.replies.tokens(_REPLY)), self.encoder.end_ids
        endings = [[]] if tokens[-1] in end_ids else [[end] for end in end_ids]
        texts = {self.encoder.reply_text(tokens + ending) for ending in endings}
        wrong = [text for text in texts if not text.endswith(_REPLY.partition("</think>")[2])]
        result = "the answer must arrive unchanged" if wrong else "OK: the answer is unchanged"
        return not wrong, (
            f"the reply {excerpt(_REPLY)} reaches the rewards as {excerpt(min(wrong or texts))} ({result})"
        )

    def alone_equals_batched(self) -> tuple[bool, str]:
        learner = self._load(per_device_train_batch_size=1)
        alone = [group for slot in range(len(self.prompts)) for group in self._sample(learner, [slot])]
        if [c.token_ids for c in completions_of(alone)] != [c.token_ids for c in completions_of(self.groups)]:
            return False, (
                "a prompt gets different replies when it is sampled alone and when it is sampled in a batch"
            )
        return _compare_passes(
            _logprobs_and_gradients(learner, self.groups), _logprobs_and_gradients(self._load(), self.groups)
        )

    def sampler_equals_plain(self) -> tuple[bool, str]:
        sampled = torch.tensor([value for c in completions_of(self.groups) for value in c.sampler_logprobs])
        gap = float((sampled - self.plain[0]).abs().max())
        return gap <= _LOGPROB_TOLERANCE, f"log-probs differ by {_against_limit(gap, _LOGPROB_TOLERANCE)}"

    def fast_equals_plain(self) -> tuple[bool, str]:
        return _compare_passes(
            _logprobs_and_gradients(self._load(gradient_checkpointing=True), self.groups), self.plain
        )

    def image_matters(self) -> tuple[bool, str]:
        learner, other = self._load(), self.encoder.encode(self._examples(seed=10)[1])
        # The tokens are reversed to make them unlikely. A model can be so sure of its own first tokens that no
        # image changes their log-probs.
        unlikely = [replace(one, token_ids=one.token_ids[::-1]) for one in self.groups[1].completions]
        seen = [
            _logprobs_and_gradients(learner, [Group(prompt, unlikely)])[0] for prompt in (self.prompts[1], other)
        ]
        change = float((seen[0] - seen[1]).abs().max())
        holds = change > _LOGPROB_TOLERANCE
        result = "OK: the model uses the image" if holds else f"too little: must be above {_LOGPROB_TOLERANCE:.0e}"
        return holds, f"swapping the image changes log-probs by up to {change:.1e} ({result})"

    def frozen_stays_frozen(self) -> tuple[bool, str]:
        """Finds the vision weights from the gradients, to catch a mistake in the family's module lists."""
        learner = self._load()
        vision = self.plain[1].keys() - _logprobs_and_gradients(learner, self.groups[:1])[1].keys()
        if unexpected := sorted(name for name in vision if learner.policy.family.part_of(name) == "language"):
            return False, (
                f"{unexpected[0]} is used only for images, but the family lists it in neither the tower nor the "
                "projector"
            )
        parts = {"language", "projector"} | ({"tower"} if self.encoder.family.has_tower else set())
        for frozen, flag in (("tower", "freeze_vision_tower"), ("projector", "freeze_projector")):
            if frozen not in parts:
                continue
            learner = self._load(**{flag: True})
            weights, part_of = dict(learner.policy.model.named_parameters()), learner.policy.family.part_of
            before = {name: weight.detach().clone() for name, weight in weights.items()}
            _logprobs_and_gradients(learner, self.groups)
            learner.apply_gradients(1e-3)
            moved = {part_of(name) for name, weight in weights.items() if not torch.equal(weight, before[name])}
            if moved != parts - {frozen}:
                return False, (
                    f"with the {frozen} frozen, all other parts and only those must change, but the parts that "
                    f"changed are: {', '.join(sorted(moved)) or 'none'}"
                )
        return True, "a frozen tower or projector does not change, and all other parts do (OK)"

    def _examples(self, seed: int) -> list[Example]:
        a, b, c = (noise_image(size, seed + number) for number, size in enumerate(_SIZES))
        if not self.encoder.family.media_kinds:
            return [probe("Name a colour."), probe("Why?"), probe("Count from one to twenty, slowly.")]
        return [probe("Name a colour."), probe(a, "What is this?"), probe(b, "Compare it with", c, "please.")]

    def _load(self, **changes: object) -> Learner:
        settings = self.settings.with_values(**changes)
        return load_learner(
            settings, self.source, self.encoder, choose_placement(DeviceConfig.of(settings), lambda _: None)
        )[0]

    def _sample(self, learner: Learner, slots: range | list[int]) -> list[Group]:
        requests = [Request(self.prompts[slot], _GROUP, (0, slot)) for slot in slots]
        return BuiltinSampler(learner.policy, self.encoder, SamplingConfig.of(self.settings)).sample(requests, 0)


def _appears_as_plain_text(text: str, usual: str) -> tuple[bool, str]:
    """The sentence must appear exactly once, without the brackets or quotes of a printed Python list."""
    unexpected = [mark for mark in ("[{", "}]", "'text'") if text.count(mark) > usual.count(mark)]
    place = max(0, text.find(_SENTENCE) - 30)
    holds = text.count(_SENTENCE) == 1 and not unexpected
    result = "OK: the test sentence appears" if holds else f"{excerpt(_SENTENCE)} must appear"
    return holds, f"the model reads {excerpt(text[place:])} ({result} once, as plain text)"


def _logprobs_and_gradients(learner: Learner, groups: list[Group]) -> tuple[Tensor, dict[str, Tensor]]:
    """The tokens' log-probs, and the gradients of those weights that get one."""
    groups = [Group(group.prompt, copy.deepcopy(group.completions)) for group in groups]
    for group in groups:
        for completion, advantage in zip(group.completions, (1.0, -0.5, 0.25), strict=True):
            completion.advantage = advantage
    learner.optimizer.zero_grad()
    learner.accumulate_gradients(groups)
    logprobs = torch.tensor([value for c in completions_of(groups) for value in c.old_logprobs or ()])
    return logprobs, {name: w.grad.cpu() for name, w in learner.optimizer.masters.items() if w.grad is not None}


def _compare_passes(
    ours: tuple[Tensor, dict[str, Tensor]], theirs: tuple[Tensor, dict[str, Tensor]]
) -> tuple[bool, str]:
    gap = float((ours[0] - theirs[0]).abs().max())
    zero = torch.zeros(())
    errors = [
        (ours[1].get(name, zero) - theirs[1].get(name, zero)).norm() for name in ours[1].keys() | theirs[1].keys()
    ]
    error = float(torch.stack(errors).norm() / torch.stack([g.norm() for g in theirs[1].values()]).norm())
    holds = gap <= _LOGPROB_TOLERANCE and error <= _GRADIENT_TOLERANCE
    return holds, (
        f"log-probs differ by {_against_limit(gap, _LOGPROB_TOLERANCE)}, "
        f"and the relative error of the gradients is {_against_limit(error, _GRADIENT_TOLERANCE)}"
    )


def _against_limit(value: float, limit: float) -> str:
    return f"{value:.1e} ({'OK' if value <= limit else 'too much'}: the limit is {limit:.0e})"
