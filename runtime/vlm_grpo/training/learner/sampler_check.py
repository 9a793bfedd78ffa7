"""Before a run's first update, the sampler's log-probs must match the learner's, up to rounding.

Otherwise the replies come from a different model than the one being trained, and the gradient is wrong.
"""

import math
from collections.abc import Sequence

from vlm_grpo.config.components import SamplerCheckConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.owners import Owners

# The largest mean gap per token that rounding can explain, at a temperature of 1 or more.
_LIMIT_FP32, _LIMIT_HALF = 0.01, 0.2
_FEWEST_TOKENS = 32  # tokens needed before one kind of row (text, image, video) is checked on its own
_CAUSES = {
    "video": "the two choose, resize or position a video's frames differently",
    "image": "the two process, encode or position images differently",
    "text": "the two have different weights, output heads or model settings",
}


def gap_limit(config: SamplerCheckConfig, exact: bool) -> float:
    """The largest allowed mean gap. `exact` means that both the sampler and the learner compute in fp32."""
    if config.max_sampler_gap is not None:
        return config.max_sampler_gap or math.inf
    if config.debug_train:  # saved rollouts may come from any model
        return math.inf
    limit = (_LIMIT_FP32 if exact else _LIMIT_HALF) / min(1.0, config.sampling.temperature)
    if config.sampling.sampler == "builtin":
        return limit
    return math.inf if config.sampling.has_unbounded_filters else limit - math.log(config.sampling.top_p)


def require_agreement(groups: Sequence[Group], limit: float, config: SamplerCheckConfig, owners: Owners) -> None:
    """Check the replies that the learner has scored. A gap that is not finite is reported elsewhere."""
    gaps: dict[str, list[float]] = {kind: [] for kind in _CAUSES}
    for group in owners.own(groups):
        for one in (completion for completion in group.completions if completion.old_logprobs):
            tokens = zip(one.sampler_logprobs, one.old_logprobs or (), one.loss_mask, strict=True)
            gaps[_kind_of(group)].extend(abs(a - b) for a, b, sampled in tokens if sampled)
    sums, counts = (dict(zip(gaps, owners.sums(*map(of, gaps.values())), strict=True)) for of in (sum, len))
    means = {kind: sums[kind] / counts[kind] for kind in reversed(gaps) if counts[kind]}
    if not means or not all(map(math.isfinite, means.values())):
        return
    over = [kind for kind in _CAUSES if means.get(kind, 0.0) > limit]
    overall = sum(sums.values()) / sum(counts.values())
    if overall <= limit and not any(counts[kind] >= _FEWEST_TOKENS for kind in over):
        return
    # The simplest kind of row that differs (text, then image, then video) indicates the cause. If the batch has no
    # simpler rows to compare with, the causes for the simpler kinds are listed too.
    kinds = list(_CAUSES)[list(_CAUSES).index(over[-1]) :]
    causes = [_CAUSES[kind] for kind in kinds if kind in over or not means.keys() & kinds[1:]]
    found = ", ".join(f"{mean:.2g} on {kind} rows" for kind, mean in means.items())
    message = (
        f"Before the first update, the sampler's and the learner's log-probabilities differ by {found}. "
        f"Rounding explains at most {limit:.2g}. The likely cause: {'; or '.join(causes)}."
    )
    fix = "Run `vlm-grpo contract` on the model, or use --share_prompt false."
    if config.sampling.sampler != "builtin":
        fix = "Start vLLM with the learner's model, image settings and precision, or use --rollout builtin."
    raise RunError("sampler-mismatch", message, f"{fix} If the gap is intended, raise --max_sampler_gap.")


def _kind_of(group: Group) -> str:
    observed = (message for one in group.completions for seen in one.observations for message in seen.messages)
    messages = (*group.prompt.example.messages, *observed)
    kinds = {part.kind for message in messages for part in message.parts if not isinstance(part, str)}
    return next((kind for kind in _CAUSES if kind in kinds), "text")
