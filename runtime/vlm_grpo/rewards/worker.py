"""The process that runs rewards, so that one that hangs can be killed. It speaks JSON lines over two pipes."""

import faulthandler
import json
import os
import random
import signal
import sys
from dataclasses import asdict
from typing import Any

from vlm_grpo.findings import Failure
from vlm_grpo.rewards import maths
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.plugins import call_plugin, load_plugin
from vlm_grpo.rewards.reply import Reply


def handle(request: dict[str, Any]) -> Any:
    match request:
        case {"job": "grade", "grader": grader, "reply": reply}:
            return asdict(GRADERS[grader].grade(Reply(**reply)))
        case {"job": "warm_up"}:
            return maths.warm_up()
        case {"job": "load", "reward": reward}:
            load_plugin(reward)
            return None
        case {"job": "call", "reward": reward, "columns": columns, "seed": seed}:
            _seed_libraries(seed)
            return call_plugin(load_plugin(reward), columns)
    raise ValueError(f"Unknown request {list(request)}")


def _seed_libraries(seed: int) -> None:
    """A reward that draws random numbers then draws the same ones in a resumed run."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def main() -> None:
    # The trainer decides when to stop; a signal sent to the whole job must not fail its last step.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests, responses = os.fdopen(int(sys.argv[1])), os.fdopen(int(sys.argv[2]), "w")
    for line in requests:
        request = json.loads(line)
        # Ends a hung reward even when the trainer was killed and cannot.
        faulthandler.dump_traceback_later(request["limit"] + 10, exit=True)
        try:
            response = {"result": handle(request)}
        except Failure as failure:
            response = {"failure": asdict(failure.findings[0])}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    main()
