"""`check --rehearse`: samples a few real groups and takes one real step, without saving anything.

All ranks rehearse together and get the same results.
"""

from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any, cast, get_args

from torch import Tensor

from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, excerpt
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.boxes import Frame
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.data.order import rows_of_rollout
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.models.device import peak_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Group, completions_of
from vlm_grpo.models.weights_sample import sample_of
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rollout.metrics import reward_metrics, reward_std_metrics, rewards_summary
from vlm_grpo.rollout.records import encoded
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.rollout.scoring import attempts_of
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.worker import LocalRolloutWorker, RolloutTask
from vlm_grpo.tools.check.contract import noise_image
from vlm_grpo.training.cold_start import GivenReplyWorker
from vlm_grpo.training.health.no_signal import WAYS_OUT_OF_ZERO_REWARD, with_ways_out
from vlm_grpo.training.learner.advantages import gap_metrics
from vlm_grpo.training.learner.learner import Learner
from vlm_grpo.training.preflight.given_replies import GivenReplies
from vlm_grpo.training.preflight.prompts import Measured

_GROUPS = 4
_LOW_PARSE_RATE = 0.2
_CLEARLY_BETTER = 0.1  # another box frame is suggested if its mean score is higher by more than this
_IMAGE_EFFECT = 1e-5


class Rehearsal:
    def __init__(
        self,
        settings: Settings,
        encoder: Encoder,
        learner: Learner,
        rewards: RewardSources,
        stop: StopRequest,
        console: Console,
    ) -> None:
        self._settings, self._encoder, self._learner = settings, encoder, learner
        self._rewards, self._stop, self._console = rewards, stop, console

    def run(self, measured: Measured) -> dict[str, Any]:
        settings, rows = self._settings, measured.rows.training
        world = self._learner.engine.world
        count = min(max(_GROUPS, world.size), len(rows))
        examples = [rows[index] for index in rows_of_rollout(0, len(rows), count, settings.order_seed)]
        if (worst := measured.prompts.worst) and worst not in examples and not worst.env:
            examples[-1] = worst  # this row is the most likely to run out of memory
        found: dict[str, Any] = {}
        if settings.supervised:
            self._console.say(f"Rehearsing {len(examples)} rows with their replies")
            replies = GivenReplies(settings, self._rewards.scorer, self._encoder)
            worker = GivenReplyWorker(cast(Dataset, examples), self._encoder, replies)
            groups = [worker.group(slot, 0) for slot in range(len(examples))]
        else:
            self._console.say(f"Rehearsing {len(examples)} groups of {settings.num_generations} replies")
            groups = self._rollout(examples)
            found = {**self._check_replies(groups), "box_frames": self._compare_frames(groups)}
        found |= {"image_effect": self._image_effect(groups, measured), **self._step(groups)}
        peaks = world.gather(peak_memory(self._learner.policy.device, self._rewards.workers_peak_gb()))
        return found | {name: max(one[name] for one in peaks) for name in peaks[0]}

    def _rollout(self, examples: list[Example]) -> list[Group]:
        settings, engine, console = self._settings, self._learner.engine, self._console
        rows = cast(Dataset, examples)  # a rollout worker only indexes the rows
        tasks = [
            RolloutTask(slot, settings.num_generations, (settings.seed, 0, slot)) for slot in range(len(examples))
        ]
        sampler = BuiltinSampler(
            engine.policy,
            self._encoder,
            SamplingConfig.of(settings),
            self._stop,
            console.report,
            engine.samples_on_shards,
        )
        local = LocalRolloutWorker(rows, self._encoder, sampler, self._rewards)
        shared = DistributedRolloutWorker(local, rows, engine.mesh, engine.sampling_batch, console)
        with engine.sampling():
            return shared.rollout(tasks, 0, settings.seed, Stopwatch())

    def _check_replies(self, groups: list[Group]) -> dict[str, Any]:
        metrics = reward_metrics(groups) | reward_std_metrics(groups)
        replies = [group.completions[0].text for group in groups]
        has_teacher = bool(self._settings.teacher_model)
        if has_teacher:
            std_note = "OK: the teacher gives a learning signal"
        elif self._settings.num_generations == 1:
            std_note = "not meaningful with one reply per group"
        elif metrics["frac_reward_zero_std"] == 1:
            std_note = "bad: no learning signal"
        else:
            std_note = "OK: rewards differ within a group"
        parse_note = "bad: below" if metrics["parse_rate"] < _LOW_PARSE_RATE else "OK: at least"
        self._console.say(
            f"{rewards_summary(metrics)}, std {metrics['reward_std']:.3f} ({std_note}), "
            f"parse rate {metrics['parse_rate']:.0%} ({parse_note} {_LOW_PARSE_RATE:.0%})"
        )
        for reply in replies:
            self._console.say(f"  {excerpt(reply, 200)}")
        never_earned = [
            name for name in ("format", "graded_format", "rec_format") if metrics.get(f"rewards/{name}") == 0
        ]
        if self._settings.learns_from_rewards and (metrics["parse_rate"] < _LOW_PARSE_RATE or never_earned):
            problem = (
                "No reply earns the format reward"
                if never_earned
                else "Few replies contain an answer that can be parsed"
            )
            fix = f"Show the expected format in the prompt template. {WAYS_OUT_OF_ZERO_REWARD}"
            self._warn("low-parse-rate", f"{problem} (parse rate {metrics['parse_rate']:.0%}).", fix)
        if metrics["frac_reward_zero_std"] == 1 and self._settings.num_generations > 1 and not has_teacher:
            message = "In every group, all replies have the same reward, so there is no learning signal."
            fix = "Check whether the rows are too hard or too easy, and whether the reward suits the replies."
            self._warn("no-signal", message, with_ways_out(fix, [metrics]))
        if metrics["truncated_share"] > 0.5:
            message = f"{metrics['truncated_share']:.0%} of the replies are truncated at max_completion_length."
            self._warn(
                "replies-truncated",
                message,
                ("Raise max_completion_length, unless the answer comes early in the reply."),
            )
        return {**metrics, "replies": replies}

    def _compare_frames(self, groups: list[Group]) -> dict[str, float]:
        """The mean box score for each coordinate frame in which the replies' boxes could be read."""
        scorer = self._rewards.scorer
        for reward in scorer.builtin_rewards:
            graded = [group for group in groups if scorer.applies_to(group.prompt.example)]
            attempts = [
                a for a in attempts_of(scorer, graded) if GRADERS[scorer.grader_name(reward, a.example)].boxes
            ]
            if attempts:
                break
        else:
            return {}
        scores = {}
        for frame in get_args(Frame):
            results = scorer.results(
                reward, [replace(a, view=replace(a.view, reply_frame=frame)) for a in attempts]
            )
            scores[frame] = fmean(result.score if isinstance(result, Grade) else 0.0 for result in results)
        used, best = attempts[0].view.reply_frame, max(scores, key=lambda frame: scores[frame])
        if scores[best] > scores[used] + _CLEARLY_BETTER:
            message = (
                f"The replies may use another box frame. Their boxes score {scores[best]:.2f} when read as "
                f"{best}, but only {scores[used]:.2f} when read as {used}, which this run uses."
            )
            self._warn(
                "box-frame", message, f"Check --box_frame against the labels, then pass --reply_box_frame {best}."
            )
        return scores

    def _image_effect(self, groups: list[Group], measured: Measured) -> dict[str, float]:
        """The largest change in the replies' log-probs when the images are replaced by noise."""
        group = next((group for group in groups if group.prompt.first_image_sizes[0]), None)
        if group is None:
            return {}
        group = encoded(group, self._encoder)  # another rank may have sampled it
        example = group.prompt.example
        other = self._encoder.encode(_with_noise(example, measured.rows.image_sizes.of(example)))
        other = replace(other, observations=group.prompt.observations)
        effects = {}
        for name, policy in (("policy", self._learner.policy), ("reference", self._learner.reference)):
            if policy:
                real, noise = (
                    self._learner.logprobs(policy, [replace(group, prompt=p)]) for p in (group.prompt, other)
                )
                gaps = (abs(a - b) for x, y in zip(real, noise, strict=True) for a, b in zip(x, y, strict=True))
                effects[name] = max(self._learner.engine.world.gather(max(gaps, default=0.0)))
        result = "OK: the model uses" if effects["policy"] >= _IMAGE_EFFECT else "Bad: the model does not use"
        self._console.say(f"{result} the image (swapping it changes log-probs by up to {effects['policy']:.3g})")
        for name in (name for name, effect in effects.items() if effect < _IMAGE_EFFECT):
            message = f"The {name}'s log-probs do not depend on the image."
            self._console.report(
                Finding("error", "image-ignored", message, "Run `vlm-grpo contract` on this model.")
            )
        return effects

    def _step(self, groups: list[Group]) -> dict[str, Any]:
        learner, policy = self._learner, self._learner.policy
        # The advantages are made up, so that the step shows which weights can change even if all rewards are
        # equal.
        for index, completion in enumerate(completions_of(groups)):
            completion.advantage = (1.0, -0.5)[index % 2]
        before = self._weight_samples()
        learner.score_with_reference(groups)
        learner.score_with_teacher(groups)
        learner.accumulate_gradients(groups)
        update = learner.apply_gradients(self._settings.learning_rate or 1e-6)
        changed = {name for name, sample in self._weight_samples().items() if not sample.equal(before[name])}
        part_of, intended = policy.family.part_of, policy.trainable().keys()
        # After one step, Adam's first moment is a multiple of the gradient.
        state = learner.optimizer.full_state()
        with_gradient = {
            name for name in intended if (mean := state.get(f"exp_avg/{name}")) and mean.fetch().any()
        }
        moved = Counter(part_of(name) for name in changed & with_gradient)
        expected = {part_of(name) for name in intended}
        if not any(piece.example.media for group in groups for piece in group.pieces):
            expected &= {"language"}
        problems = [f"{name} changed although it is frozen" for name in sorted(changed - intended)[:1]]
        problems += [f"no weight in the {part} part changed" for part in sorted(expected - moved.keys())]
        if update.skipped:
            problems = ["the gradient is not finite"]
        result = "Bad: one step did not change" if problems else "OK: one step changed"
        counts = ", ".join(f"{part} {count}" for part, count in moved.items()) or "none"
        self._console.say(f"{result} the expected parts of the model (tensors changed: {counts})")
        for problem in problems:
            fix = "Run `vlm-grpo contract` on this model, and check --learning_rate."
            self._console.report(Finding("error", "wrong-weights-move", f"In the trial step, {problem}.", fix))
        return {"moved": dict(moved), **({} if self._settings.supervised else gap_metrics(groups, learner.owners))}

    def _weight_samples(self) -> dict[str, Tensor]:
        """A few values of every weight, in the precision in which the optimizer accumulates updates."""
        engine, state, samples = self._learner.engine, self._learner.optimizer.full_state(), {}
        for name, _ in engine.policy.model.named_parameters():
            master, compensation = state.get(f"master/{name}"), state.get(f"compensation/{name}")
            sample = sample_of(master.fetch() if master else engine.weight(name)).float().cpu()
            samples[name] = sample + (sample_of(compensation.fetch()).cpu() if compensation else 0)
        return samples

    def _warn(self, code: str, message: str, fix: str) -> None:
        self._console.report(Finding("warning", code, message, fix))


def _with_noise(example: Example, sizes: list[tuple[int, int]]) -> Example:
    images = iter([noise_image(size, seed) for seed, size in enumerate(sizes, start=1000)])
    messages = [
        Message(m.role, tuple(next(images) if isinstance(p, Media) and p.kind == "image" else p for p in m.parts))
        for m in example.messages
    ]
    return replace(example, messages=tuple(messages))
