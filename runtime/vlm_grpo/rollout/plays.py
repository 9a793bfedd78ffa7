"""An episode while it is sampled, as samplers see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlm_grpo.data.example import Message
from vlm_grpo.envs.pool import Session
from vlm_grpo.models.encoding import Encoder, Prompt, Stretch
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Completion, Episode, Group
from vlm_grpo.rollout.turns import Turn


@dataclass(eq=False)
class Play:
    group: Group
    member: int
    seed: tuple[int, ...] | None  # its group's
    session: Session
    room: int  # the most tokens of its next turn
    read: int = 0  # how many of the completion's tokens the model has had as input

    @property
    def completion(self) -> Completion:
        return self.group.completions[self.member]

    @property
    def episode(self) -> Episode:
        assert self.completion.episode is not None
        return self.completion.episode

    @property
    def unread(self) -> list[Stretch]:
        """The end of the last reply, and the observation."""
        return self.group.stretches(self.completion, self.read)


# Takes a turn for each play, and returns those that go on, with their observations appended.
Advance = Callable[[Sequence[Play], Sequence[Turn]], list[Play]]


def turn_requests(plays: Sequence[Play]) -> list[tuple[Play, Request]]:
    """Their samples come in the order of the plays. A group's first turn is one request."""
    requests = []
    for play in plays:
        prompt, turn = play.group.prompt, len(play.episode.replies)
        if turn:
            seed = None if play.seed is None else (*play.seed, play.member, turn)
            requests.append((play, Request(prompt, 1, seed, tuple(play.completion.token_ids), play.room)))
        elif play.member == 0:
            requests.append((play, Request(prompt, len(play.group.completions), play.seed, (), play.room)))
    return requests


def observed(prompt: Prompt, messages: tuple[Message, ...], encoder: Encoder) -> Prompt:
    """The observation's tensors, which the prompt keeps for its group."""
    if messages not in prompt.observations:
        prompt.observations[messages] = encoder.encode_observation(prompt.example, messages)
    return prompt.observations[messages]
