"""The tensors of a checkpoint and of the final model. All are safetensors, and nothing is pickled.

They are whole and go by name, whatever the engine. All ranks call the savers, and only the main one has a folder.
"""

from collections import deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vlm_grpo.checkpoints.tensor_files import spilled, write_safetensors
from vlm_grpo.engines.base import Engine
from vlm_grpo.findings import InputError, describe
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.optimizer import PendingTensor
from vlm_grpo.models.policy import Policy

OPTIMIZER = "training/optimizer.safetensors"
MOVED_REFERENCE = "training/reference.safetensors"
UNFINISHED_ROLLOUT = "training/rollout.jsonl"


def save_policy(engine: Engine, processor: Any, folder: Path | None) -> None:
    """A folder for from_pretrained: the model, or with LoRA the adapter."""
    if not engine.policy.lora:
        save_merged_model(engine, processor, folder)
        return
    state = {f"base_model.model.{name}": engine.weight(name) for name in engine.policy.trainable()}
    if folder:
        engine.policy.lora.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        processor.save_pretrained(folder)


def save_merged_model(engine: Engine, processor: Any, folder: Path | None) -> None:
    """The whole model for from_pretrained. LoRA is merged into a copy of each weight, so training can go on."""
    model, weights = engine.policy.model, engine.file_tensors()
    if folder is None:
        deque(weights if engine.is_sharded else (), maxlen=0)
        return
    held = spilled(weights, folder) if engine.is_sharded else nullcontext({name: w.cpu() for name, w in weights})
    with held as by_name:
        _save_model(model, folder, by_name | engine.unused_tensors)
    processor.save_pretrained(folder)


def save_training_state(learner: Learner, folder: Path | None, reference_moves: bool) -> dict[str, str]:
    """Returns the files' checksums, taken on the way: reading an optimizer back would take minutes."""
    if folder:
        (folder / OPTIMIZER).parent.mkdir()
    files = {OPTIMIZER: learner.optimizer.whole_state()}
    if reference_moves and learner.reference:
        files[MOVED_REFERENCE] = {
            name: PendingTensor(weight.shape, weight.dtype, partial(learner.engine.reference_weight, name))
            for name, weight in learner.policy.trainable().items()
        }
    tick = learner.engine.world.tick
    return {name: write_safetensors(tensors, folder and folder / name, tick) for name, tensors in files.items()}


def restore_lora(policy: Policy, folder: Path) -> None:
    from peft import set_peft_model_state_dict

    result = set_peft_model_state_dict(policy.lora, _read(folder / "adapter_model.safetensors"))
    if absent := [name for name in result.missing_keys if "lora_" in name] + result.unexpected_keys:
        raise _broken(folder, f"its adapter does not fit the model at {absent[0]}")


@torch.no_grad()
def restore_training_state(learner: Learner, folder: Path) -> None:
    try:
        learner.optimizer.load_state(_read(folder / OPTIMIZER))
    except ValueError as error:
        raise _broken(folder, str(error)) from error
    if learner.reference and (folder / MOVED_REFERENCE).exists():
        for name, weight in _read(folder / MOVED_REFERENCE).items():
            learner.engine.set_reference_weight(name, weight)


def _save_model(model: Any, folder: Path, state: dict[str, Tensor]) -> None:
    # transformers loads generation configs that it refuses to save, such as top_k without do_sample.
    original = model.generation_config
    model.generation_config = type(original)()
    try:
        model.save_pretrained(folder, state_dict=state, save_original_format=False)  # it is in that format
    finally:
        model.generation_config = original
    original.to_json_file(folder / "generation_config.json")


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise _broken(path, describe(error)) from error


def _broken(path: Path, problem: str) -> InputError:
    message = f"The checkpoint cannot be restored: {problem}."
    return InputError(
        "checkpoint-incomplete", message, "Name an earlier one in --resume_from_checkpoint.", str(path)
    )
