"""EasyR1's core API, with EasyR1's names, implemented on the code that the trainer uses."""

from vlm_grpo.easyr1.core_algos import (
    ADV_ESTIMATOR_MAP,
    AdaptiveKLController,
    AdvantageEstimator,
    FixedKLController,
    KLController,
    average_loss,
    compute_advantage_return,
    compute_kl,
    compute_policy_loss,
    compute_rewards,
    compute_value_loss,
    get_kl_controller,
    register_adv_estimator,
)
from vlm_grpo.easyr1.logger import Tracker
from vlm_grpo.easyr1.protocol import DataProto, DataProtoItem, pad_dataproto_to_divisor, unpad_dataproto
from vlm_grpo.easyr1.seqlen_balancing import (
    get_seqlen_balanced_partitions,
    prepare_dynamic_batch,
    restore_dynamic_batch,
)

__all__ = [
    "ADV_ESTIMATOR_MAP",
    "AdaptiveKLController",
    "AdvantageEstimator",
    "DataProto",
    "DataProtoItem",
    "FixedKLController",
    "KLController",
    "Tracker",
    "average_loss",
    "compute_advantage_return",
    "compute_kl",
    "compute_policy_loss",
    "compute_rewards",
    "compute_value_loss",
    "get_kl_controller",
    "get_seqlen_balanced_partitions",
    "pad_dataproto_to_divisor",
    "prepare_dynamic_batch",
    "register_adv_estimator",
    "restore_dynamic_batch",
    "unpad_dataproto",
]
