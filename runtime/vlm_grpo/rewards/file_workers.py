"""The worker processes that run users' reward files. Each worker loads every file."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vlm_grpo.config.components import RewardConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.core.interrupts import Interrupted, StopRequest
from vlm_grpo.core.workers import WorkerDied, WorkerProcess, wait_for_any
from vlm_grpo.rewards.catalog import metric_name
from vlm_grpo.rewards.reply import Grade


class FileWorkers:
    def __init__(self, config: RewardConfig, stop: StopRequest) -> None:
        self._config, self._stop = config, stop
        self.processes: list[WorkerProcess] = []

    def load(self, reward: str) -> str:
        """Returns the function's calling convention."""
        return str(self._request(reward, [{"job": "load"}] * self._config.reward_plugin_workers)[0])

    def call(
        self, reward: str, columns: dict[str, list[Any]], truths: list[Any], groups: Sequence[int], seed: int
    ) -> list[Grade | None]:
        """`groups` holds the group id of each reply.

        A reward may compare the replies of a group, so all of them go to the same worker.
        """
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        shares: list[list[int]] = [[] for _ in range(min(len(numbers), self._config.reward_plugin_workers))]
        for index, group in enumerate(groups):
            shares[numbers[group] % len(shares)].append(index)
        requests = [
            {
                "job": "call",
                "columns": {name: [column[index] for index in share] for name, column in columns.items()},
                "truths": [truths[index] for index in share],
                "seed": (seed + (number << 20)) % 2**32 if number else seed,
            }
            for number, share in enumerate(shares)
        ]
        grades: dict[int, Any] = {}
        for share, response in zip(shares, self._request(reward, requests), strict=True):
            grades |= zip(share, response, strict=True)
        return [grades[index] and Grade(**grades[index]) for index in range(len(groups))]

    def close(self) -> None:
        while self.processes:
            self.processes.pop().close()

    def _request(self, reward: str, requests: Sequence[dict[str, Any]]) -> list[Any]:
        """Sends one request to each worker, and returns the responses.

        A failure is raised only after all responses have been read, so that the workers stay usable.
        """
        config, limit = self._config, self._config.reward_plugin_timeout
        self.processes += [WorkerProcess(self._stop) for _ in requests[len(self.processes) :]]
        active = self.processes[: len(requests)]
        shared: dict[str, Any] = {"reward_type": config.reward_type, "keywords": config.reward_function_kwargs}
        shared["class_options"] = json.dumps(config.class_options)
        responses, failures = [], []
        with self._closing_on_timeout_or_crash(reward):
            for process, request in zip(active, requests, strict=True):
                process.send(limit, reward=reward, **shared, **request)
            deadline = time.monotonic() + limit
            while working := [process for process in active if not process.is_ready()]:
                if time.monotonic() > deadline:
                    raise TimeoutError
                wait_for_any(working, self._stop, limit)
            for process in active:
                try:
                    responses.append(process.receive(limit))
                except RunError as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]
        return responses

    @contextmanager
    def _closing_on_timeout_or_crash(self, reward: str) -> Iterator[None]:
        name = metric_name(reward)
        file = reward.removesuffix(f":{name}")
        try:
            yield
        except Interrupted:  # the next call would read this one's responses
            self.close()
            raise
        except TimeoutError as error:
            self.close()
            message = f"The reward {name} did not return within {self._config.reward_plugin_timeout:g} s."
            raise RunError(
                "reward-timeout",
                message,
                "Make the reward function faster, or raise --reward_plugin_timeout.",
                file,
            ) from error
        except WorkerDied as error:
            self.close()
            message = f"The process of the reward {name} ended with {error}."
            fix = "Check whether the reward function crashes or runs out of memory."
            raise RunError("reward-raised", message, fix, file) from error
