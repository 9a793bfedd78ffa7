"""The interface between the rollout worker and every sampler: `Request` in, groups out.

To add a sampler, implement `Sampler`, or only `TurnGenerator` and wrap it in `TurnSampler`. Then open it in
`generation/choice.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Protocol, cast

import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.data.example import Example, Message
from vlm_grpo.envs.pool import Session
from vlm_grpo.models.encoding import PROBE, Encoder, EpisodePart, Prompt
from vlm_grpo.models.group import Completion, Episode, Group


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    count: int
    # Each reply is seeded with this and its index in the group. None means greedy decoding.
    seed: tuple[int, ...] | None
    # An episode's tokens after the prompt, as the learner sees them: placeholders are expanded.
    history: tuple[int, ...] = ()
    max_tokens: int | None = None  # None: max_completion_length
    history_images: tuple[Image.Image, ...] = ()  # the images in `history`, as the processor gets them


@dataclass(frozen=True)
class SampledTurn:
    token_ids: list[int]  # with the end token, if it finished
    logprobs: list[float]
    finished: bool
    # With routing replay: [the context and all new tokens but the last, MoE layers, experts per token].
    experts: Tensor | None = None
    versions: list[int] | None = None  # of each token, if the weights may change while a reply is sampled


class TurnGenerator(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[list[SampledTurn]]:
        """Continues each request by one turn, `count` times."""


class ConcurrentTurnGenerator(TurnGenerator, Protocol):
    def prepare(self, requests: Sequence[Request]) -> Callable[[], list[list[SampledTurn]]]:
        """Does the part of `generate` that needs the encoder. Any thread may then call the result for the rest."""


# An episode in progress, as samplers see it.


@dataclass(eq=False)
class LiveEpisode:
    group: Group
    member: int
    seed: tuple[int, ...] | None  # the seed of its group
    session: Session
    max_tokens: int  # the maximum number of tokens in its next turn
    tokens_read: int = 0  # how many of the completion's tokens the model has had as input

    @property
    def completion(self) -> Completion:
        return self.group.completions[self.member]

    @property
    def episode(self) -> Episode:
        assert self.completion.episode is not None
        return self.completion.episode

    @property
    def unread(self) -> list[EpisodePart]:
        """The end of the last reply, and the observation."""
        return self.group.episode_parts(self.completion, self.tokens_read)


# Takes one sampled turn per episode, and returns the episodes that continue, with their observations appended.
Advance = Callable[[Sequence[LiveEpisode], Sequence[SampledTurn]], list[LiveEpisode]]


def turn_requests(episodes: Sequence[LiveEpisode]) -> list[tuple[LiveEpisode, Request]]:
    """The requests' samples come in the order of the episodes. A group's first turn is a single request."""
    requests = []
    for episode in episodes:
        if episode.episode.replies:
            requests.append((episode, _own_request(episode)))
        elif episode.member == 0:
            group = episode.group
            requests.append(
                (episode, Request(group.prompt, len(group.completions), episode.seed, (), episode.max_tokens))
            )
    return requests


def _own_request(episode: LiveEpisode) -> Request:
    seed = None if episode.seed is None else (*episode.seed, episode.member, len(episode.episode.replies))
    return Request(episode.group.prompt, 1, seed, tuple(episode.completion.token_ids), episode.max_tokens)


def observed(prompt: Prompt, messages: tuple[Message, ...], encoder: Encoder) -> Prompt:
    """The observation's tensors, cached on the prompt so that its group shares them."""
    if messages not in prompt.observations:
        prompt.observations[messages] = encoder.encode_observation(prompt.example, messages)
    return prompt.observations[messages]


@dataclass
class Occupancy:
    """Counts for the metric decode_occupancy. A reply's first token comes from prefill, and is not counted."""

    tokens: int = 0  # that the decoding passes sampled
    capacity: int = 0  # the tokens that those passes would have sampled with a full batch

    def take(self) -> dict[str, int]:
        """Returns both counts, and resets them."""
        counts = {"decoded_tokens": self.tokens, "decode_capacity": self.capacity}
        self.tokens = self.capacity = 0
        return counts


class Sampler(Protocol):
    @property
    def occupancy(self) -> Occupancy:
        """The counts stay 0 if the sampler cannot see its batches."""

    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]: ...

    def sample_episodes(self, episode_groups: Sequence[Sequence[LiveEpisode]], advance: Advance) -> None:
        """Sample turns until `advance` returns no episode. Each inner sequence holds one group's episodes."""


_ImagesOf = Callable[[tuple[Message, ...]], Sequence[Image.Image]]


@dataclass(frozen=True)
class TurnSampler:
    """A complete sampler, made from a library that can only continue token sequences, such as vLLM."""

    generator: TurnGenerator
    encoder: Encoder
    occupancy: Occupancy = field(default_factory=Occupancy)

    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]:
        answers = self.generator.generate(requests)
        groups = []
        for request, turns in zip(requests, answers, strict=True):
            length, experts = len(request.prompt), turns[0].experts
            group = Group(request.prompt, [self._completion(turn, length, policy_version) for turn in turns])
            group.prompt_experts = None if experts is None else experts[:length]
            groups.append(group)
        return groups

    def sample_episodes(self, episode_groups: Sequence[Sequence[LiveEpisode]], advance: Advance) -> None:
        """The generator's prefix cache carries an episode from turn to turn."""
        live = [episode for members in episode_groups for episode in members]
        images_of = self._image_cache()
        while live:
            requests = [_with_images(episode, request, images_of) for episode, request in turn_requests(live)]
            turns = [turn for answers in self.generator.generate(requests) for turn in answers]
            for episode, turn in zip(live, turns, strict=True):
                _extend_experts(episode, turn.experts)
            live = advance(live, turns)

    def single_turns(self) -> Callable[[LiveEpisode], Callable[[], SampledTurn]]:
        """Returns a function that prepares the next turn of one episode, for another thread to sample."""
        generator, images_of = cast(ConcurrentTurnGenerator, self.generator), self._image_cache()

        def prepare(episode: LiveEpisode) -> Callable[[], SampledTurn]:
            generate = generator.prepare([_with_images(episode, _own_request(episode), images_of)])

            def sample() -> SampledTurn:
                ((turn,),) = generate()
                _extend_experts(episode, turn.experts)
                return turn

            return sample

        return prepare

    def _image_cache(self) -> _ImagesOf:
        return cache(lambda messages: self.encoder.images_of(Example(messages, "", "", PROBE)))

    def _completion(self, turn: SampledTurn, prompt_length: int, version: int) -> Completion:
        text, mask = self.encoder.reply_text(turn.token_ids), [True] * len(turn.token_ids)
        version = min(turn.versions or [version])
        completion = Completion(turn.token_ids, mask, turn.logprobs, turn.finished, version, text)
        completion.experts = None if turn.experts is None else turn.experts[prompt_length:]
        completion.token_versions = turn.versions
        return completion


def _with_images(episode: LiveEpisode, request: Request, images_of: _ImagesOf) -> Request:
    images = (image for seen in episode.completion.observations for image in images_of(seen.messages))
    return replace(request, history_images=tuple(images))


def _extend_experts(episode: LiveEpisode, experts: Tensor | None) -> None:
    """Each token keeps the experts of the turn that first read it."""
    if experts is None:
        return
    group, completion, length = episode.group, episode.completion, len(episode.group.prompt)
    if group.prompt_experts is None:
        group.prompt_experts = experts[:length]
    known = experts[:0] if completion.experts is None else completion.experts
    completion.experts = torch.cat([known, experts[length + len(known) :]])
