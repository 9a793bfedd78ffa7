"""The settings that select a GRPO variant, and the published values of each variant."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vlm_grpo.config.fields import Numbers, Section, setting

# These values come from EasyR1's Geometry3K recipes, because those have published results on vision-language
# models.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"adv_estimator": "grpo", "loss_type": "default"},
    "dapo": {"epsilon": 0.2, "epsilon_high": 0.28, "beta": 0, "online_filtering": True, "loss_avg_mode": "token"},
    "gspo": {"loss_type": "gspo_token", "loss_avg_mode": "seq", "epsilon": 3e-4, "epsilon_high": 4e-4, "beta": 0},
    "cispo": {"loss_type": "cispo", "epsilon": 0, "epsilon_high": 4, "loss_avg_mode": "token"},
    "sapo": {"loss_type": "sapo", "tau_positive": 1.0, "tau_negative": 1.05, "beta": 0, "loss_avg_mode": "token"},
    "rloo": {"adv_estimator": "rloo"},
    "remax": {"adv_estimator": "remax"},
    "reinforce_plus_plus": {
        "adv_estimator": "reinforce_plus_plus",
        "use_kl_loss": False,
        "kl_penalty": "kl",
        "beta": 1e-3,
        "loss_avg_mode": "token",
    },
}


def _rejecting(value: str, reason: str) -> BeforeValidator:
    def check(given: Any) -> Any:
        if given == value:
            raise ValueError(reason)
        return given

    return BeforeValidator(check)


Algorithm = Literal["grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "remax", "reinforce_plus_plus"]
Estimator = Annotated[
    Literal["grpo", "dr_grpo", "gdpo", "grpo_passk", "rloo", "remax", "reinforce_plus_plus"],
    _rejecting("gae", "GAE needs a critic, and vlm-grpo does not train a critic"),
]
KlPenalty = Annotated[
    Literal["k3", "low_var_kl", "kl", "abs", "mse"],
    _rejecting("full", "the full KL needs the log-probs of all tokens, and only sampled tokens are scored"),
    BeforeValidator(lambda name: {"k1": "kl", "k2": "mse"}.get(str(name), name)),
]


class ObjectiveSettings(Section):
    """Objective"""

    algorithm: Algorithm | None = setting(
        None,
        "Applies the published values of this algorithm to the other settings. Settings that you pass with it "
        "override those values.",
        may_change=True,
    )
    adv_estimator: Estimator = setting("grpo", "The method that computes advantages from rewards.")
    advantage_epsilon: float = setting(
        1e-4, "Added to the standard deviation of a group's rewards, before advantages are divided by it.", gt=0
    )
    gamma: float = setting(
        1.0, "The discount factor. Used only if adv_estimator is reinforce_plus_plus.", ge=0, le=1
    )
    loss_type: Literal["default", "gspo", "gspo_token", "cispo", "sapo"] = setting(
        "default", "The policy loss. `default` is PPO's clipped loss."
    )
    loss_avg_mode: Literal["seq", "token"] = setting(
        "seq",
        "How the loss is averaged. With `seq`, every reply has the same weight. With `token`, every token has the "
        "same weight.",
    )
    epsilon: float = setting(0.2, "The lower clip bound of the probability ratio is 1 - epsilon.", ge=0, le=1)
    epsilon_high: float | None = setting(
        None,
        "The upper clip bound of the probability ratio is 1 + epsilon_high. Default: the value of epsilon.",
        ge=0,
    )
    clip_ratio_dual: float | None = setting(
        None,
        "Dual clip: for a token with a negative advantage, the probability ratio is capped at this value. "
        "Default: no cap.",
        gt=1,
    )
    tau_positive: float = setting(
        1.0,
        "The temperature of SAPO's soft gate for positive advantages. A higher value makes the gate sharper.",
        gt=0,
    )
    tau_negative: float = setting(
        1.05,
        "The temperature of SAPO's soft gate for negative advantages. A higher value makes the gate sharper.",
        gt=0,
    )
    log_prob_diff_min: float = setting(
        -20.0, "In the policy loss, the log of the probability ratio is clamped to at least this value.", lt=0
    )
    log_prob_diff_max: float = setting(
        20.0, "In the policy loss, the log of the probability ratio is clamped to at most this value.", gt=0, le=80
    )
    entropy_coef: float = setting(
        0.0, "The weight of an entropy bonus. The loss is lowered by this weight times the mean entropy.", ge=0
    )
    top_entropy_quantile: float = setting(
        1.0,
        "Only this share of a step's tokens, those with the highest entropy, get the advantage of their reply. 1 "
        "turns this off.",
        gt=0,
        le=1,
    )


class KlSettings(Section):
    """KL to the reference model"""

    beta: float = setting(0.04, "The weight of the KL penalty. With 0, no reference model is needed.", ge=0)
    use_kl_loss: bool = setting(
        True, "If true, the KL penalty is added to the loss. If false, it is subtracted from the reward."
    )
    kl_penalty: KlPenalty = setting("k3", "The KL estimator. low_var_kl is k3, capped at 10.")
    kl_type: Literal["fixed", "adaptive"] = setting(
        "fixed", "Whether beta is fixed, or adapts to keep the KL near kl_target."
    )
    kl_target: float = setting(0.1, "The KL that beta is adjusted to reach, if kl_type is adaptive.", gt=0)
    kl_horizon: float = setting(
        10000.0, "If kl_type is adaptive, beta changes by up to about 20% over this number of replies.", gt=0
    )
    sync_ref_model: bool = setting(
        False, "Move the reference model's weights towards the policy's every ref_model_sync_steps steps."
    )
    ref_model_sync_steps: int = setting(
        512, "The number of steps between updates of the reference model, if sync_ref_model is on.", ge=1
    )
    ref_model_mixup_alpha: float = setting(
        0.6,
        "With sync_ref_model, each update sets the reference model to alpha x policy + (1 - alpha) x reference.",
        ge=0,
        le=1,
    )


class UpdateSettings(Section):
    """Several updates per rollout"""

    prompts_per_update: int | None = setting(
        None, "The number of prompts in one optimizer update. Default: all prompts of the step.", ge=1
    )
    optimizer_steps: int | None = setting(
        None,
        "The number of optimizer updates that the prompts of a step are split into. Use it instead of "
        "prompts_per_update.",
        ge=1,
    )
    ppo_epochs: int = setting(
        1,
        "The number of passes that each step makes over its rollout. Every pass runs all of the step's updates.",
        ge=1,
    )
    num_iterations: int = setting(
        1, "The number of consecutive steps that train on the same rollout, as in VLM-R1.", ge=1
    )


class FilterSettings(Section):
    """Filtering and long replies (DAPO)"""

    online_filtering: bool = setting(
        False, "Drop groups that have no learning signal, and sample more groups to replace them."
    )
    filter_key: str = setting(
        "overall",
        "The reward that online filtering looks at: overall (the total), the name of a reward, or the name of a "
        "part of a reward.",
    )
    filter_low: float | None = setting(
        None,
        "Online filtering keeps a group only if its mean reward is above this value. If neither filter_low nor "
        "filter_high is set, it keeps every group whose rewards are not all equal.",
    )
    filter_high: float | None = setting(
        None, "Online filtering keeps a group only if its mean reward is below this value."
    )
    prompts_per_round: int | None = setting(
        None, "The number of prompts that online filtering samples in each round. Default: prompts_per_step.", ge=1
    )
    max_try_make_batch: int = setting(
        20,
        "Maximum number of sampling rounds per step in online filtering. 0 or less means no limit.",
        may_change=True,
    )
    skip_flat_prompts: bool = setting(
        False,
        "Sample a row less often if its recent groups had the same task reward for every reply (GRESO). This has "
        "an effect from the second pass over the rows.",
    )
    overlong_buffer_length: int = setting(
        0,
        "Penalise a reply that ends within this many tokens of max_completion_length. The penalty grows linearly "
        "towards that limit. 0 turns the penalty off.",
        ge=0,
    )
    overlong_penalty_factor: float = setting(
        1.0, "The penalty for a reply that reaches max_completion_length, if overlong_buffer_length is set.", ge=0
    )
    mask_truncated_completions: bool = setting(
        False, "Leave replies that were truncated at the length limit out of the loss."
    )


class MismatchSettings(Section):
    """Mismatch between sampler and learner (write bounds as UPPER LOWER, as in XTuner)"""

    rollout_is_threshold: Numbers = setting(
        [],
        "Turns on importance weights, which correct for differences between the sampler and the learner, and "
        "sets their bounds: UPPER LOWER, such as 5 0.5.",
    )
    rollout_is_level: Literal["token", "sequence", "geometric"] = setting(
        "token",
        "Whether an importance weight is the probability ratio of one token, the product of the ratios over the "
        "reply (sequence), or their geometric mean.",
    )
    rollout_is_mode: Literal["truncate", "mask", "both"] = setting(
        "truncate",
        "What happens to an importance weight outside its bounds. `truncate` clamps the weight. `mask` leaves the "
        "token out of the loss. `both` applies `mask` first, and then `truncate`.",
    )
    rollout_is_mask_threshold: Numbers = setting(
        [],
        "Separate bounds (UPPER LOWER) on the importance weights for masking, if rollout_is_mode is mask or "
        "both. Default: rollout_is_threshold.",
    )
    rollout_is_veto_threshold: Numbers = setting(
        [],
        "If the importance ratio of any token is outside these bounds (UPPER LOWER), the complete reply is left "
        "out of the loss.",
    )
    fp32_lm_head: bool = setting(
        False, "Compute the output head (the logits) in fp32, in both the sampler and the learner."
    )
    routing_replay: bool = setting(
        False, "For Qwen's MoE models: the learner routes each token to the experts that the sampler chose for it."
    )
