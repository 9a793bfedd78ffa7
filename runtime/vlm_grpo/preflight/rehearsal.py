"""A few real groups and one real step, none of it saved. All ranks rehearse together, and find the same."""

from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any, cast, get_args

from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.boxes import Frame
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.data.order import rows_of_rollout
from vlm_grpo.findings import Finding, excerpt
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.weighing import gap_metrics
from vlm_grpo.models.device import peak_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.weights_sample import sample_of
from vlm_grpo.preflight.contract import noise_picture
from vlm_grpo.preflight.prompts import Measured
from vlm_grpo.ranks.sharing import SharedAnswerer
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.answering import LocalAnswerer, Task
from vlm_grpo.rollout.group import Group, completions_of
from vlm_grpo.rollout.records import encoded
from vlm_grpo.rollout.sampler import BuiltinSampler
from vlm_grpo.rollout.scoring import attempts_of
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.metrics import Stopwatch, reward_metrics, rewards_summary, spread_metrics

_GROUPS = 4
_LOW_PARSE_RATE = 0.2
_CLEARLY_BETTER = 0.1  # in mean score, for another box frame
_IMAGE_EFFECT = 1e-5


class Rehearsal:
    def __init__(
        self,
        settings: Settings,
        encoder: Encoder,
        learner: Learner,
        scorer: Scorer,
        stop: StopRequest,
        console: Console,
    ) -> None:
        self._settings, self._encoder, self._learner = settings, encoder, learner
        self._scorer, self._stop, self._console = scorer, stop, console

    def run(self, measured: Measured) -> dict[str, Any]:
        settings, rows = self._settings, measured.rows.training
        world = self._learner.engine.world
        count = min(max(_GROUPS, world.size), len(rows))
        examples = [rows[index] for index in rows_of_rollout(0, len(rows), count, settings.order_seed)]
        if (worst := measured.prompts.worst) and worst not in examples and not worst.env:
            examples[-1] = worst  # if anything runs out of memory, this will
        self._console.say(f"Rehearsing {len(examples)} groups of {settings.num_generations}")
        groups = self._answer(examples)
        found = {
            **self._judge_replies(groups),
            "box_frames": self._compare_frames(groups),
            "image_effect": self._image_effect(groups, measured),
            **self._step(groups),
        }
        peaks = world.gather(peak_memory(self._learner.policy.device, self._scorer.workers_peak_gb()))
        return found | {name: max(one[name] for one in peaks) for name in peaks[0]}

    def _answer(self, examples: list[Example]) -> list[Group]:
        settings, engine, console = self._settings, self._learner.engine, self._console
        rows = cast(Dataset, examples)  # an answerer only indexes them
        tasks = [Task(slot, settings.num_generations, (settings.seed, 0, slot)) for slot in range(len(examples))]
        sampler = BuiltinSampler(
            engine.policy, self._encoder, settings, self._stop, console.report, engine.samples_on_shards
        )
        local = LocalAnswerer(rows, self._encoder, sampler, self._scorer)
        shared = SharedAnswerer(local, rows, engine.world, engine.answering, settings, console)
        with engine.sampling():
            return shared.answer(tasks, 0, settings.seed, Stopwatch())

    def _judge_replies(self, groups: list[Group]) -> dict[str, Any]:
        metrics = reward_metrics(groups) | spread_metrics(groups)
        replies = [group.completions[0].text for group in groups]
        self._console.say(
            f"{rewards_summary(metrics)}, std {metrics['reward_std']:.3f}, parse rate {metrics['parse_rate']:.0%}"
        )
        for reply in replies:
            self._console.say(f"  {excerpt(reply, 200)}")
        unearned = [name for name in ("format", "rec_format") if metrics.get(f"rewards/{name}") == 0]
        if metrics["parse_rate"] < _LOW_PARSE_RATE or unearned:
            problem = (
                "No reply earns the format reward" if unearned else "Few replies hold an answer that can be read"
            )
            fix = "Show the format in the template, or first fine-tune on replies that have it."
            self._warn("low-parse-rate", f"{problem} (parse rate {metrics['parse_rate']:.0%}).", fix)
        if metrics["frac_reward_zero_std"] == 1 and self._settings.num_generations > 1:
            message = "The replies of each group have equal rewards, so there is nothing to learn from."
            self._warn(
                "no-signal", message, "The rows are too hard or too easy, or the reward does not fit the replies."
            )
        if metrics["truncated_share"] > 0.5:
            message = f"{metrics['truncated_share']:.0%} of the replies are cut at max_completion_length."
            self._warn("replies-truncated", message, "Raise it, unless the answer comes first.")
        return {**metrics, "replies": replies}

    def _compare_frames(self, groups: list[Group]) -> dict[str, float]:
        """The mean box score under each reading of the replies' numbers."""
        scorer = self._scorer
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
                f"The replies' boxes score {scores[best]:.2f} read as {best}, and {scores[used]:.2f} as {used}."
            )
            self._warn(
                "box-frame", message, f"Check --box_frame against the labels, then pass --reply_box_frame {best}."
            )
        return scores

    def _image_effect(self, groups: list[Group], measured: Measured) -> dict[str, float]:
        """How far the same replies' log-probs move when the images are noise."""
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
                effects[name] = max(
                    abs(a - b) for x, y in zip(real, noise, strict=True) for a, b in zip(x, y, strict=True)
                )
        self._console.say(f"Another image moves the log-probs by up to {effects['policy']:.3g}")
        for name in (name for name, effect in effects.items() if effect < _IMAGE_EFFECT):
            message = f"The {name}'s log-probs do not depend on the image."
            self._console.report(
                Finding("error", "image-ignored", message, "Run `vlm-grpo contract` on this model.")
            )
        return effects

    def _step(self, groups: list[Group]) -> dict[str, Any]:
        learner, policy = self._learner, self._learner.policy
        # Made-up advantages: the question is which weights can move, even if these rewards were all equal.
        for index, completion in enumerate(completions_of(groups)):
            completion.advantage = (1.0, -0.5)[index % 2]
        before = self._weight_samples()
        learner.score_with_reference(groups)
        learner.accumulate_gradients(groups)
        update = learner.apply_gradients(self._settings.learning_rate or 1e-6)
        changed = {name for name, sample in self._weight_samples().items() if not sample.equal(before[name])}
        part_of, intended = policy.adapter.part_of, policy.trainable().keys()
        # After one step, Adam's first moment is a multiple of the gradient.
        state = learner.optimizer.whole_state()
        reached = {name for name in intended if (mean := state.get(f"exp_avg/{name}")) and mean.fetch().any()}
        moved = Counter(part_of(name) for name in changed & reached)
        expected = {part_of(name) for name in intended}
        if not any(piece.example.media for group in groups for piece in group.pieces):
            expected &= {"language"}
        self._console.say(
            f"One step moved these tensors: {', '.join(f'{p} {n}' for p, n in moved.items()) or 'none'}"
        )
        problems = [f"{name} is frozen, and moved" for name in sorted(changed - intended)[:1]]
        problems += [f"nothing in the {part} moved" for part in sorted(expected - moved.keys())]
        if update.skipped:
            problems = ["the gradient is not finite"]
        for problem in problems:
            fix = "Run `vlm-grpo contract` on this model, and check --learning_rate."
            self._console.report(Finding("error", "wrong-weights-move", f"In the trial step, {problem}.", fix))
        return {"moved": dict(moved), **gap_metrics(groups)}

    def _weight_samples(self) -> dict[str, Tensor]:
        """A few values of every weight, at the precision in which updates add up."""
        engine, state, samples = self._learner.engine, self._learner.optimizer.whole_state(), {}
        for name, _ in engine.policy.model.named_parameters():
            master, carried = state.get(f"master/{name}"), state.get(f"compensation/{name}")
            sample = sample_of(master.fetch() if master else engine.weight(name)).float().cpu()
            samples[name] = sample + (sample_of(carried.fetch()).cpu() if carried else 0)
        return samples

    def _warn(self, code: str, message: str, fix: str) -> None:
        self._console.report(Finding("warning", code, message, fix))


def _with_noise(example: Example, sizes: list[tuple[int, int]]) -> Example:
    pictures = iter([noise_picture(size, seed) for seed, size in enumerate(sizes, start=1000)])
    messages = [
        Message(
            m.role, tuple(next(pictures) if isinstance(p, Media) and p.kind == "image" else p for p in m.parts)
        )
        for m in example.messages
    ]
    return replace(example, messages=tuple(messages))
