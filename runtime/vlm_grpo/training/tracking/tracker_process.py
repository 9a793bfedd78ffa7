"""The process that sends metrics to one tracker.

Each tracker has a context manager that opens a run, yields a logging function, and closes the run.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlm_grpo.training.tracking.trackers import has_wandb_login

Log = Callable[[dict[str, float], int], object]


@contextmanager
def _tensorboard(folder: Path, project: str, name: str, config: dict[str, Any]) -> Iterator[Log]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    root = os.environ.get("TENSORBOARD_DIR")
    writer = EventFileWriter(str(Path(root, project, name) if root else folder / "tensorboard"))

    def log(metrics: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        writer.flush()

    yield log
    writer.close()


@contextmanager
def _wandb(folder: Path, project: str, name: str, config: dict[str, Any]) -> Iterator[Log]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if not has_wandb_login():
        os.environ["WANDB_MODE"] = "offline"
    import wandb

    project, directory = os.environ.get("WANDB_PROJECT", project), os.environ.get("WANDB_DIR", folder)
    with wandb.init(project=project, name=name, config=config, dir=directory) as run:
        yield lambda metrics, step: run.log(metrics, step=step)


@contextmanager
def _mlflow(folder: Path, project: str, name: str, config: dict[str, Any]) -> Iterator[Log]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_TRACKING_URI", f"sqlite:///{folder / 'mlflow.db'}")
    import mlflow

    mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", project))
    with mlflow.start_run(run_name=name):
        mlflow.log_params(config)
        # MLflow does not allow @ in metric names.
        yield lambda metrics, step: mlflow.log_metrics(
            {k.replace("@", "_at_"): v for k, v in metrics.items()}, step
        )


@contextmanager
def _swanlab(folder: Path, project: str, name: str, config: dict[str, Any]) -> Iterator[Log]:
    import swanlab

    mode: Any = os.environ.get("SWANLAB_MODE") or ("cloud" if os.environ.get("SWANLAB_API_KEY") else "offline")
    directory = os.environ.get("SWANLAB_DIR", str(folder / "swanlog"))
    swanlab.init(project=project, experiment_name=name, config=config, logdir=directory, mode=mode)
    yield lambda metrics, step: swanlab.log(metrics, step=step)
    swanlab.finish()


def _follow(path: str, parent: int) -> Iterator[dict[str, Any]]:
    with open(path, encoding="utf-8") as stream:
        line = ""
        while True:
            is_orphan = os.getppid() != parent
            line += stream.readline()
            if line.endswith("\n"):
                event, line = json.loads(line), ""
                if "end" in event:
                    return
                yield event
            elif is_orphan:
                return
            else:
                time.sleep(0.2)


def main() -> None:
    name, path, parent = sys.argv[1:]
    events = _follow(path, int(parent))
    run = next(events)
    opener = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow, "swanlab": _swanlab}[name]
    with opener(Path(run["folder"]), run["project"], run["name"], run["config"]) as log:
        for event in events:
            log(event["metrics"], event["step"])
