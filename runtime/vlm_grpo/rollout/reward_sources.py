"""The two sources of a run's rewards: reward functions and environments.

Both run in worker processes. This module does not import torch.
"""

from collections.abc import Callable, Mapping
from typing import Any

from vlm_grpo.config.components import EnvironmentConfig, RewardConfig
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.envs.pool import Environments
from vlm_grpo.rewards.scorer import Scorer


class RewardSources:
    def __init__(
        self,
        rewards: RewardConfig,
        environments: EnvironmentConfig,
        stop: StopRequest | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        stop = stop or StopRequest()
        self.scorer, self.environments = Scorer(rewards, stop, functions), Environments(environments, stop)
        self._peak_bytes = 0

    def workers_peak_gb(self) -> float:
        """The peak total memory of the worker processes. Memory is measured only when this method is called."""
        processes = [*self.scorer.processes, *self.environments.processes]
        self._peak_bytes = max(self._peak_bytes, sum(process.memory_bytes() for process in processes))
        return self._peak_bytes / 1e9

    def close(self) -> None:
        self.environments.close()
        self.scorer.close()
