"""The teacher of on-policy distillation. It encodes each prompt with its own processor, and scores the student's
sampled tokens as they are."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from PIL import ImageOps

from vlm_grpo.core.findings import RunError
from vlm_grpo.data.example import Example, Media, Message, Part
from vlm_grpo.data.images import load_image
from vlm_grpo.generation.sampler import observed
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.models.group import Completion, Group, completions_of
from vlm_grpo.models.policy import Policy

_IMPOSSIBLE = -100.0  # the log-prob of a token that the teacher cannot produce. JSON has no infinity

# Returns the log-probs of each reply's tokens under the policy.
Score = Callable[[Policy, Sequence[Group]], list[list[float]]]


@dataclass
class Teacher:
    policy: Policy
    encoder: Encoder
    _has_seen_an_image: bool = False

    def logprobs(self, groups: Sequence[Group], score: Score) -> list[list[float]]:
        """One value for each of the student's tokens. The tokens of observations get 0."""
        prompts: dict[int, Prompt] = {}  # a group may arrive in several parts
        for group in groups:
            if id(group.prompt) not in prompts:
                prompts[id(group.prompt)] = self.encoder.encode(group.prompt.example)
        own = [self._own_group(group, prompts[id(group.prompt)]) for group in groups]
        if not self._has_seen_an_image:
            self._require_sight(own, score)
        rows = []
        for student, teacher, row in zip(
            completions_of(groups), completions_of(own), score(self.policy, own), strict=True
        ):
            values = compress(row, teacher.loss_mask)
            rows.append(
                [
                    self._bounded(token, next(values)) if is_sampled else 0.0
                    for token, is_sampled in zip(student.token_ids, student.loss_mask, strict=True)
                ]
            )
        return rows

    @property
    def _vocabulary_size(self) -> int:
        """Models with one tokenizer pad their embeddings to different sizes, and a student may sample padding."""
        return self.policy.family.config.get_text_config().vocab_size

    def _bounded(self, token: int, logprob: float) -> float:
        return max(logprob, _IMPOSSIBLE) if token < self._vocabulary_size else _IMPOSSIBLE

    def _own_group(self, group: Group, prompt: Prompt) -> Group:
        return Group(prompt, [self._own_completion(one, group.prompt, prompt) for one in group.completions])

    def _own_completion(self, completion: Completion, student: Prompt, prompt: Prompt) -> Completion:
        """Replaces each observation with the teacher's encoding of it, whose images may have another length."""
        size, filler = self._vocabulary_size, self.encoder.end_ids[0]
        sampled = [token if token < size else filler for token in completion.token_ids]
        tokens: list[int] = []
        mask: list[bool] = []
        observations, start = [], 0
        for observation in completion.observations:
            # An observation's first token closes the reply, and may have been sampled.
            tokens += sampled[start : observation.start + 1]
            mask += completion.loss_mask[start : observation.start + 1]
            observations.append(replace(observation, start=len(tokens) - 1))
            rest = observed(prompt, observation.messages, self.encoder).token_ids.tolist()[1:]
            tokens, mask = tokens + rest, mask + [False] * len(rest)
            start = observation.start + len(student.observations[observation.messages])
        tokens, mask = tokens + sampled[start:], mask + completion.loss_mask[start:]
        episode = completion.episode and replace(completion.episode, observations=observations)
        return Completion(tokens, mask, [0.0] * len(tokens), completion.finished, 0, episode=episode)

    def _require_sight(self, groups: Sequence[Group], score: Score) -> None:
        """A teacher that ignores the image still gives plausible scores, so it is tried on an inverted image."""
        with_images = (g for g in groups if any(media.kind == "image" for media in g.prompt.example.media))
        if (group := next(with_images, None)) is None:
            return
        original = replace(group, completions=group.completions[:1])
        prompt = self.encoder.encode(_with_inverted_images(group.prompt.example))
        inverted = replace(original, prompt=replace(prompt, observations=group.prompt.observations))
        if score(self.policy, [original]) == score(self.policy, [inverted]):
            message = (
                "The teacher gives the same log-probs when the image is inverted, so it does not see the image."
            )
            raise RunError(
                "teacher-mismatch", message, "Run `vlm-grpo contract` on the teacher, or use another one."
            )
        self._has_seen_an_image = True


def _with_inverted_images(example: Example) -> Example:
    def inverted(part: Part) -> Part:
        if isinstance(part, str) or part.kind != "image":
            return part
        file = io.BytesIO()
        ImageOps.invert(load_image(part, example.origin)).save(file, "bmp")
        return Media(file.getvalue())

    return replace(
        example, messages=tuple(Message(m.role, tuple(map(inverted, m.parts))) for m in example.messages)
    )
