"""The worker process that runs rewards. It is a separate process so that a hung reward can be killed.

Requests and responses are JSON lines, sent over two pipes.
"""

import faulthandler
import importlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from vlm_grpo.core.findings import Failure
from vlm_grpo.core.workers import end_with_trainer, kill_own_group, seed_libraries, survive_stop_signals
from vlm_grpo.data.boxes import View
from vlm_grpo.rewards import maths
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.plugins import load_plugin
from vlm_grpo.rewards.reply import Reply


def handle(request: dict[str, Any]) -> Iterator[Any]:
    """Yields one response per reply for a `grade` request, and a single response for any other request."""
    match request:
        case {"job": "grade", "jobs": jobs}:
            for grader, reply in jobs:
                yield vars(GRADERS[grader].grade(Reply(**{**reply, "view": View(**reply["view"])})))
        case {"job": "warm_up", "symbolic": symbolic, "boxes": boxes}:
            if symbolic:
                maths.warm_up()
            if boxes:
                importlib.import_module("pycocotools.cocoeval")
            yield None
        case {"job": "load", "reward": reward, "keywords": keywords}:
            plugin = load_plugin(reward, request["reward_type"], frozenset(keywords), request["class_options"])
            plugin.require_keywords(keywords)
            yield plugin.convention
        case {"job": "call", "reward": reward, "columns": columns, "truths": truths, "keywords": keywords}:
            plugin = load_plugin(reward, request["reward_type"], frozenset(keywords), request["class_options"])
            seed_libraries(request["seed"])
            yield [grade and vars(grade) for grade in plugin.call(columns, truths, keywords)]
        case _:
            raise ValueError(f"Unknown request {list(request)}")


def main() -> None:
    requests, responses = os.fdopen(int(sys.argv[1])), os.fdopen(int(sys.argv[2]), "w")
    survive_stop_signals()
    end_with_trainer(requests.fileno())
    for line in requests:
        request = json.loads(line)
        # The worker exits if a reward hangs, even if the trainer is no longer alive to kill it.
        faulthandler.dump_traceback_later(request["limit"] * len(request.get("jobs", [None])) + 10, exit=True)
        try:
            for result in handle(request):
                print(json.dumps({"result": result}), file=responses, flush=True)
        except Failure as failure:
            print(json.dumps({"failure": asdict(failure.findings[0])}), file=responses, flush=True)
        faulthandler.cancel_dump_traceback_later()
    kill_own_group()
