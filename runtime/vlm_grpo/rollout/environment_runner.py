"""Passes replies and observations between a sampler and the environments, and records the tokens of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from vlm_grpo.core.findings import InputError
from vlm_grpo.core.interleaving import Task, interleave
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.example import Example
from vlm_grpo.envs.pool import Environments, Fault, Session
from vlm_grpo.generation.sampler import LiveEpisode, SampledTurn, Sampler, TurnSampler, observed
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Completion, Episode, Group, Observation


@dataclass(frozen=True)
class EpisodeStart:
    example: Example
    count: int
    seed: tuple[int, ...] | None  # for sampling
    state_seed: int  # for the environments, unless the row sets its own seed


@dataclass(frozen=True)
class EnvironmentRunner:
    encoder: Encoder
    environments: Environments
    clock: Stopwatch

    def run(
        self, starts: Sequence[EpisodeStart], sampler: Sampler, policy_version: int
    ) -> list[list[LiveEpisode]]:
        """Returns the finished episodes of each start. All episodes take each turn together."""
        try:
            groups = self._open(starts, policy_version)
            sampler.sample_episodes(groups, self._advance)
        except BaseException:
            self.environments.close()
            raise
        return self._reviewed(groups)

    def run_independently(
        self, starts: Sequence[EpisodeStart], sampler: TurnSampler, policy_version: int
    ) -> list[list[LiveEpisode]]:
        """Like `run`, but no episode waits for another. Other threads may be using the environments."""
        groups, prepare = self._open(starts, policy_version), sampler.single_turns()
        interleave([self._play(live, prepare) for group in groups for live in group], self.environments.stop)
        return self._reviewed(groups)

    def _play(self, live: LiveEpisode, prepare: Callable[[LiveEpisode], Callable[[], SampledTurn]]) -> Task:
        goes_on = True
        while goes_on:
            turn = yield prepare(live)
            self._append_reply(live, turn)
            yield partial(self.environments.step, [live.session], [live.completion.text])
            goes_on = live.session.can_continue and self._append_observation(live, turn.finished)
        yield partial(self.environments.end, [live.session])
        _record_outcome(live)

    def _open(self, starts: Sequence[EpisodeStart], version: int) -> list[list[LiveEpisode]]:
        with self.clock.part("environment"):
            opened = self.environments.open([(start.example, start.count, start.state_seed) for start in starts])
        try:
            return [self._start_group(start, *pair, version) for start, pair in zip(starts, opened, strict=True)]
        except InputError:  # the run may skip this row and go on
            self.environments.end([session for _, sessions in opened for session in sessions])
            raise

    def _reviewed(self, groups: list[list[LiveEpisode]]) -> list[list[LiveEpisode]]:
        self.environments.review([(live.group.prompt.example, live.session) for group in groups for live in group])
        return groups

    def _start_group(
        self, start: EpisodeStart, opened: Example, sessions: Sequence[Session], version: int
    ) -> list[LiveEpisode]:
        """An episode that has already failed still gets one reply, so that every group is complete."""
        try:
            prompt = self.encoder.encode(opened)
        except InputError as error:
            prompt = self.encoder.encode(start.example)
            for session in sessions:
                session.fault = session.fault or _input_fault("its first messages", error)
        group = Group(prompt, [Completion([], [], [], True, version, episode=Episode()) for _ in sessions])
        room = self._max_reply_tokens(len(prompt))
        return [LiveEpisode(group, member, start.seed, session, room) for member, session in enumerate(sessions)]

    def _advance(self, episodes: Sequence[LiveEpisode], turns: Sequence[SampledTurn]) -> list[LiveEpisode]:
        for live, turn in zip(episodes, turns, strict=True):
            self._append_reply(live, turn)
        with self.clock.part("environment"):
            self.environments.step(
                [live.session for live in episodes], [live.completion.text for live in episodes]
            )
        goes_on = {
            live: live.session.can_continue and self._append_observation(live, turn.finished)
            for live, turn in zip(episodes, turns, strict=True)
        }
        ended = [live for live in episodes if not goes_on[live]]
        with self.clock.part("environment"):
            self.environments.end([live.session for live in ended])
        for live in ended:
            _record_outcome(live)
        return [live for live in episodes if goes_on[live]]

    def _append_reply(self, live: LiveEpisode, turn: SampledTurn) -> None:
        completion = live.completion
        if turn.versions:  # an observation counts as read by the weights that sampled the next token
            known = completion.token_versions or []
            observed_tokens = turn.versions[:1] * (len(completion.token_ids) - len(known))
            completion.token_versions = known + observed_tokens + turn.versions
            completion.policy_version = completion.token_versions[0]
        completion.token_ids += turn.token_ids
        completion.loss_mask += [True] * len(turn.token_ids)
        completion.sampler_logprobs += turn.logprobs
        completion.finished &= turn.finished
        completion.text = self.encoder.reply_text(turn.token_ids)
        live.episode.replies.append(completion.text)
        live.tokens_read = len(completion.token_ids) - 1

    def _append_observation(self, live: LiveEpisode, reply_finished: bool) -> bool:
        """Returns False if the observation cannot be encoded, or if it would leave no room for another reply."""
        prompt, completion, messages = live.group.prompt, live.completion, live.session.observation
        try:
            ids = observed(prompt, messages, self.encoder).token_ids.tolist()
        except InputError as error:
            live.session.fault = _input_fault("its observation", error)
            return False
        # The observation's tokens start with the template's end token. If the reply ended on that token, it is not
        # repeated. If the reply was truncated or ended on another token, the template's token closes the reply.
        overlap = int(reply_finished and len(ids) > 1 and ids[0] == completion.token_ids[-1])
        start = len(completion.token_ids) - overlap
        live.max_tokens = self._max_reply_tokens(len(prompt) + start + len(ids))
        if live.max_tokens < max(1, self.encoder.config.min_completion_length):
            return False
        live.episode.observations.append(Observation(start, messages))
        completion.token_ids += ids[overlap:]
        completion.loss_mask += [False] * (len(ids) - overlap)
        completion.sampler_logprobs += [0.0] * (len(ids) - overlap)
        return True

    def _max_reply_tokens(self, used: int) -> int:
        return min(self.encoder.config.max_completion_length, self.encoder.episode_limit - used)


def _input_fault(what: str, error: InputError) -> Fault:
    return Fault(f"the model cannot take {what} as input. {error.findings[0].message}")


def _record_outcome(live: LiveEpisode) -> None:
    session, episode = live.session, live.episode
    episode.rewards, episode.ending = session.rewards, session.ending or "out_of_tokens"
    episode.problem = session.fault.problem if session.fault else None
    live.completion.finished &= episode.ending != "out_of_tokens"
