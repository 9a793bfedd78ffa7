"""The settings that choose a member of the GRPO family, and the published sets of them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vlm_grpo.config.fields import Numbers, Section, setting

# The values of EasyR1's Geometry3K recipes, which are the ones with published results on vision-language models.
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


def _refusing(value: str, reason: str) -> BeforeValidator:
    def check(given: Any) -> Any:
        if given == value:
            raise ValueError(reason)
        return given

    return BeforeValidator(check)


Algorithm = Literal["grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "remax", "reinforce_plus_plus"]
Estimator = Annotated[
    Literal["grpo", "dr_grpo", "grpo_passk", "rloo", "remax", "reinforce_plus_plus"],
    _refusing("gae", "it needs a critic, and training a critic is out of scope"),
]
KlPenalty = Annotated[
    Literal["k3", "low_var_kl", "kl", "abs", "mse"],
    _refusing("full", "it needs the whole vocabulary, and only sampled tokens are scored"),
    BeforeValidator(lambda name: {"k1": "kl", "k2": "mse"}.get(str(name), name)),
]


class ObjectiveSettings(Section):
    """Objective"""

    algorithm: Algorithm | None = setting(None, "Sets that algorithm's published values.", free=True)
    adv_estimator: Estimator = setting("grpo", "How rewards become advantages.")
    advantage_epsilon: float = setting(1e-4, "Added to a group's deviation.", gt=0)
    gamma: float = setting(1.0, "Discount of reinforce_plus_plus.", ge=0, le=1)
    loss_type: Literal["default", "gspo", "gspo_token", "cispo", "sapo"] = setting("default", "The policy loss.")
    loss_avg_mode: Literal["seq", "token"] = setting("seq", "Whether each completion or each token counts alike.")
    epsilon: float = setting(0.2, "The probability ratio is clipped below at 1 - epsilon.", ge=0, le=1)
    epsilon_high: float | None = setting(None, "And above at 1 + epsilon_high. Default: epsilon.", ge=0)
    clip_ratio_dual: float | None = setting(None, "Largest ratio that counts for a negative advantage.", gt=1)
    tau_positive: float = setting(1.0, "SAPO's sharpness for positive advantages.", gt=0)
    tau_negative: float = setting(1.05, "And for negative ones.", gt=0)
    log_prob_diff_min: float = setting(-20.0, "Lower bound of the log-ratio.", lt=0)
    log_prob_diff_max: float = setting(20.0, "Upper bound of the log-ratio.", gt=0, le=80)


class KlSettings(Section):
    """KL to the reference"""

    beta: float = setting(0.04, "Weight of the KL. 0 needs no reference model.", ge=0)
    use_kl_loss: bool = setting(True, "Add it to the loss. false takes it from the reward instead.")
    kl_penalty: KlPenalty = setting("k3", "The estimator. low_var_kl is k3 capped at 10.")
    kl_type: Literal["fixed", "adaptive"] = setting("fixed", "Whether beta moves to hold the KL at kl_target.")
    kl_target: float = setting(0.1, "The KL that an adaptive beta aims for.", gt=0)
    kl_horizon: float = setting(10000.0, "Completions over which beta moves by up to 20%.", gt=0)
    sync_ref_model: bool = setting(False, "Move the reference towards the policy at intervals.")
    ref_model_sync_steps: int = setting(512, "Steps between those moves.", ge=1)
    ref_model_mixup_alpha: float = setting(0.6, "The policy's share in each move.", ge=0, le=1)


class UpdateSettings(Section):
    """Several updates a rollout"""

    prompts_per_update: int | None = setting(None, "Prompts in one optimizer update. Default: the step's.", ge=1)
    optimizer_steps: int | None = setting(
        None, "Or: the number of updates that a step's prompts are cut into.", ge=1
    )
    ppo_epochs: int = setting(1, "Passes over those updates within a step.", ge=1)
    num_iterations: int = setting(1, "Steps on each rollout, as in VLM-R1.", ge=1)


class FilterSettings(Section):
    """Filtering and long replies (DAPO)"""

    online_filtering: bool = setting(False, "Drop groups that teach nothing, and sample more in their place.")
    filter_key: str = setting("overall", "The reward that is judged: overall, a reward's name or a part's.")
    filter_low: float | None = setting(None, "Keep a group whose mean is above this. Default: any with spread.")
    filter_high: float | None = setting(None, "And below this.")
    prompts_per_round: int | None = setting(None, "Prompts sampled in each try. Default: the step's.", ge=1)
    max_try_make_batch: int = setting(20, "Most tries a step. 0 or less is no limit.", free=True)
    overlong_buffer_length: int = setting(0, "Penalise replies in this many last tokens before the limit.", ge=0)
    overlong_penalty_factor: float = setting(1.0, "The penalty at the limit.", ge=0)
    mask_truncated_completions: bool = setting(False, "Leave replies that were cut at the limit out of the loss.")


class MismatchSettings(Section):
    """Sampler and learner (bounds are UPPER LOWER, as in XTuner)"""

    rollout_is_threshold: Numbers = setting([], "Turns importance weights on, within these bounds.")
    rollout_is_level: Literal["token", "sequence", "geometric"] = setting(
        "token", "What a weight is computed over."
    )
    rollout_is_mode: Literal["truncate", "mask", "both"] = setting("truncate", "What happens past the bounds.")
    rollout_is_mask_threshold: Numbers = setting([], "Other bounds for masking. Default: the same.")
    rollout_is_veto_threshold: Numbers = setting([], "One token past these rejects its whole completion.")
    fp32_lm_head: bool = setting(False, "Multiply by the output head in fp32, in sampler and learner.")
    routing_replay: bool = setting(False, "The learner uses the experts that the sampler chose (Qwen's MoEs).")
