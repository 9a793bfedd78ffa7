"""The tensors of a checkpoint and of the final model. All are safetensors, and nothing is pickled."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from vlm_grpo.findings import InputError, describe
from vlm_grpo.learner.learner import Learner
from vlm_grpo.models.policy import Policy

OPTIMIZER = "training/optimizer.safetensors"
MOVED_REFERENCE = "training/reference.safetensors"
UNFINISHED_ROLLOUT = "training/rollout.jsonl"


def save_policy(policy: Policy, processor: Any, folder: Path) -> None:
    """A folder for from_pretrained: the model, or with LoRA the adapter."""
    if policy.lora:
        policy.lora.save_pretrained(folder, save_embedding_layers=False)
    else:
        _save_model(policy.model, folder)
    processor.save_pretrained(folder)


@torch.no_grad()
def save_merged_model(policy: Policy, processor: Any, folder: Path) -> None:
    """The whole model for from_pretrained. LoRA is merged into a copy of each weight, so training can go on."""
    state = None
    if policy.lora:
        state = {
            k.replace(".base_layer.", "."): v for k, v in policy.model.state_dict().items() if ".lora_" not in k
        }
        for name, module in policy.model.named_modules():
            if hasattr(module, "get_delta_weight"):
                base = state[f"{name}.weight"]
                state[f"{name}.weight"] = (base.float() + module.get_delta_weight("default")).to("cpu", base.dtype)
    _save_model(policy.model, folder, state)
    processor.save_pretrained(folder)


def save_training_state(learner: Learner, folder: Path, reference_moves: bool) -> None:
    (folder / OPTIMIZER).parent.mkdir()
    save_file(learner.optimizer.state(), folder / OPTIMIZER)
    if reference_moves and learner.reference:
        trained = learner.policy.trainable()
        weights = {name: w.data for name, w in learner.reference.model.named_parameters() if name in trained}
        save_file(weights, folder / MOVED_REFERENCE)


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
            learner.reference.model.get_parameter(name).copy_(weight)


def _save_model(model: Any, folder: Path, state: dict[str, torch.Tensor] | None = None) -> None:
    # transformers loads generation configs that it refuses to save, such as top_k without do_sample.
    original = model.generation_config
    model.generation_config = type(original)()
    try:
        model.save_pretrained(folder, state_dict=state)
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
