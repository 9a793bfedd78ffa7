"""The workers that run users' reward files. Every file is loaded in each of them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import RunError
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rewards.catalog import metric_name
from vlm_grpo.rewards.process import RewardProcess, WorkerDied, wait_for_any
from vlm_grpo.rewards.reply import Grade


class FileWorkers:
    def __init__(self, settings: Settings, stop: StopRequest) -> None:
        self._settings, self._stop = settings, stop
        self.processes: list[RewardProcess] = []

    def load(self, reward: str) -> str:
        """Returns the function's calling convention."""
        return str(self._ask(reward, [{"job": "load"}] * self._settings.reward_plugin_workers)[0])

    def call(
        self, reward: str, columns: dict[str, list[Any]], truths: list[Any], groups: Sequence[int], seed: int
    ) -> list[Grade | None]:
        """`groups` has an id for each reply. A reward may compare a group's replies, so they go to one worker."""
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        shares: list[list[int]] = [[] for _ in range(min(len(numbers), self._settings.reward_plugin_workers))]
        for place, group in enumerate(groups):
            shares[numbers[group] % len(shares)].append(place)
        requests = [
            {
                "job": "call",
                "columns": {name: [column[place] for place in share] for name, column in columns.items()},
                "truths": [truths[place] for place in share],
                "seed": (seed + (number << 20)) % 2**32 if number else seed,
            }
            for number, share in enumerate(shares)
        ]
        grades: dict[int, Any] = {}
        for share, response in zip(shares, self._ask(reward, requests), strict=True):
            grades |= zip(share, response, strict=True)
        return [grades[place] and Grade(**grades[place]) for place in range(len(groups))]

    def close(self) -> None:
        while self.processes:
            self.processes.pop().close()

    def _ask(self, reward: str, requests: Sequence[dict[str, Any]]) -> list[Any]:
        """One request a worker. All are answered before a failure is raised, so that the workers stay usable."""
        settings, limit = self._settings, self._settings.reward_plugin_timeout
        self.processes += [RewardProcess(self._stop) for _ in requests[len(self.processes) :]]
        asked = self.processes[: len(requests)]
        shared = {"reward_type": settings.reward_type, "keywords": settings.reward_function_kwargs}
        responses, failures = [], []
        with self._closing_on_loss(reward):
            for process, request in zip(asked, requests, strict=True):
                process.send(limit, reward=reward, **shared, **request)
            deadline = time.monotonic() + limit
            while working := [process for process in asked if not process.is_ready()]:
                if time.monotonic() > deadline:
                    raise TimeoutError
                wait_for_any(working, self._stop, limit)
            for process in asked:
                try:
                    responses.append(process.receive(limit))
                except RunError as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]
        return responses

    @contextmanager
    def _closing_on_loss(self, reward: str) -> Iterator[None]:
        name = metric_name(reward)
        file = reward.removesuffix(f":{name}")
        try:
            yield
        except TimeoutError as error:
            self.close()
            message = f"The reward {name} did not return within {self._settings.reward_plugin_timeout:g} s."
            raise RunError("reward-timeout", message, "Fix it, or raise --reward_plugin_timeout.", file) from error
        except WorkerDied as error:
            self.close()
            message = f"The process of the reward {name} ended with {error}."
            fix = "Look for a crash or a lack of memory in it."
            raise RunError("reward-raised", message, fix, file) from error
