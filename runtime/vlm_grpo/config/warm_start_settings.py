"""The settings of the two ways to learn without a reward: a supervised cold start, and distillation."""

from vlm_grpo.config.fields import Section, setting

ANSWER = "{Answer}"
NO_REWARD = "none"


class WarmStartSettings(Section):
    """Cold start and distillation"""

    supervised: bool = setting(
        False,
        "Train on each row's given reply with the cross-entropy loss, and sample nothing. `vlm-grpo cold-start` "
        "sets this.",
    )
    reply_template: str | None = setting(
        None,
        "For a cold start: the reply to train on, in which {Answer} stands for the row's label. Default: the "
        "row's final assistant turn.",
    )
    teacher_model: str | None = setting(
        None,
        "On-policy distillation: a frozen model with the same tokenizer, which scores every sampled token. To "
        "learn only from the teacher, add --reward_funcs none.",
    )
    teacher_kl_coef: float = setting(
        1.0,
        "The weight of distillation. Each token's advantage gains this weight times the difference between the "
        "teacher's and the policy's log-prob.",
        gt=0,
    )
