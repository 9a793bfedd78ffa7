"""Stands between a sampler and the environments, and writes down each episode token by token."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.data.example import Example
from vlm_grpo.envs.pool import Environments, Fault, Session
from vlm_grpo.findings import InputError
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rollout.group import Completion, Episode, Group, Observation
from vlm_grpo.rollout.plays import Play, observed
from vlm_grpo.rollout.sampler import Sampler
from vlm_grpo.rollout.turns import Turn
from vlm_grpo.tracking.metrics import Stopwatch


@dataclass(frozen=True)
class Start:
    example: Example
    count: int
    seed: tuple[int, ...] | None  # for sampling
    state_seed: int  # for the environments, unless the row has one


@dataclass(frozen=True)
class Referee:
    encoder: Encoder
    environments: Environments
    clock: Stopwatch

    def play(self, starts: Sequence[Start], sampler: Sampler, policy_version: int) -> list[list[Play]]:
        """The finished plays of each start."""
        try:
            with self.clock.part("environment"):
                opened = self.environments.open([(one.example, one.count, one.state_seed) for one in starts])
            parties = [
                self._party(start, *pair, policy_version) for start, pair in zip(starts, opened, strict=True)
            ]
            sampler.play(parties, self._advance)
        except BaseException:
            self.environments.close()
            raise
        self.environments.review([(p.group.prompt.example, p.session) for party in parties for p in party])
        return parties

    def _party(self, start: Start, opened: Example, sessions: Sequence[Session], version: int) -> list[Play]:
        """An episode that has failed already still gets one reply, so that every group is whole."""
        try:
            prompt = self.encoder.encode(opened)
        except InputError as error:
            prompt = self.encoder.encode(start.example)
            for session in sessions:
                session.fault = session.fault or _unusable("its first messages", error)
        group = Group(prompt, [Completion([], [], [], True, version, episode=Episode()) for _ in sessions])
        room = self._room(len(prompt))
        return [Play(group, member, start.seed, session, room) for member, session in enumerate(sessions)]

    def _advance(self, plays: Sequence[Play], turns: Sequence[Turn]) -> list[Play]:
        for play, turn in zip(plays, turns, strict=True):
            self._append_reply(play, turn)
        with self.clock.part("environment"):
            self.environments.step([play.session for play in plays], [play.completion.text for play in plays])
        goes_on = {
            play: play.session.goes_on and self._append_observation(play, turn.finished)
            for play, turn in zip(plays, turns, strict=True)
        }
        over = [play for play in plays if not goes_on[play]]
        with self.clock.part("environment"):
            self.environments.end([play.session for play in over])
        for play in over:
            _conclude(play)
        return [play for play in plays if goes_on[play]]

    def _append_reply(self, play: Play, turn: Turn) -> None:
        completion = play.completion
        completion.token_ids += turn.token_ids
        completion.loss_mask += [True] * len(turn.token_ids)
        completion.sampler_logprobs += turn.logprobs
        completion.finished &= turn.finished
        completion.text = self.encoder.reply_text(turn.token_ids)
        play.episode.replies.append(completion.text)
        play.read = len(completion.token_ids) - 1

    def _append_observation(self, play: Play, reply_finished: bool) -> bool:
        """Whether it could be, with room for another reply."""
        prompt, completion, messages = play.group.prompt, play.completion, play.session.observation
        try:
            ids = observed(prompt, messages, self.encoder).token_ids.tolist()
        except InputError as error:
            play.session.fault = _unusable("its observation", error)
            return False
        # A reply that was cut, or that ended on another token than the template's, is closed for it.
        overlap = int(reply_finished and len(ids) > 1 and ids[0] == completion.token_ids[-1])
        start = len(completion.token_ids) - overlap
        play.room = self._room(len(prompt) + start + len(ids))
        if play.room < max(1, self.encoder.settings.min_completion_length):
            return False
        play.episode.observations.append(Observation(start, messages))
        completion.token_ids += ids[overlap:]
        completion.loss_mask += [False] * (len(ids) - overlap)
        completion.sampler_logprobs += [0.0] * (len(ids) - overlap)
        return True

    def _room(self, used: int) -> int:
        return min(self.encoder.settings.max_completion_length, self.encoder.episode_limit - used)


def _unusable(what: str, error: InputError) -> Fault:
    return Fault(f"the model cannot take {what}. {error.findings[0].message}")


def _conclude(play: Play) -> None:
    session, episode = play.session, play.episode
    episode.rewards, episode.ending = session.rewards, session.ending or "out_of_tokens"
    episode.problem = session.fault.problem if session.fault else None
    play.completion.finished &= episode.ending != "out_of_tokens"
