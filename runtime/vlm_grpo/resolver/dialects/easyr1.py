"""EasyR1's settings, translated into ours."""

from pathlib import Path
from typing import Any

from vlm_grpo.config.recipes import TEMPLATES
from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.dialects.keys import Given

# Behaviour that is fixed in EasyR1, so it has no key there.
_FIXED = {"advantage_epsilon": 1e-6, "decay_biases_and_norms": True, "keep_best_checkpoint": True}
_EXAMPLE_REWARDS = {"math": "easyr1_math", "r1v": "r1v", "dapo": "dapo", "android_gui": "android_gui"}
# Example files as they were named before release 0.3.1.
_EARLIER_EXAMPLES = {"math_format": "math", "r1v_format": "r1v", "dapo_format": "dapo", "math_dapo": "dapo"}
_IS_BF16 = {"bf16": True, "bfloat16": True, "fp32": False, "float32": False, "32": False}
_AT_THE_END_ONLY = 10**9


def translate_easyr1(given: Given, findings: list[Finding]) -> dict[str, Any]:
    return _Translation(given, findings).values()


def _absent_example(name: str, *folders: str) -> str:
    """If the path is one of EasyR1's example files and does not exist, return the example's name."""
    path = Path(name)
    is_example = path.parent.parent.name == "examples" and path.parent.name in folders
    return _EARLIER_EXAMPLES.get(path.stem, path.stem) if is_example and not path.exists() else ""


class _Translation:
    def __init__(self, given: Given, findings: list[Finding]) -> None:
        self._given, self._get, self._findings = given, given.get, findings

    def values(self) -> dict[str, Any]:
        parts = (self._data(), self._actor(), self._optimizer(), self._rollout(), self._trainer())
        return {
            **_FIXED,
            **self._given.direct(),
            **{name: value for part in parts for name, value in part.items()},
        }

    def _data(self) -> dict[str, Any]:
        values: dict[str, Any] = {"format_prompt": self._template(), "reward_funcs": self._reward()}
        values["reward_type"] = self._reward_type(values["reward_funcs"])
        sets = (
            ("train_files", "data_file_paths", "image_folders"),
            ("val_files", "val_file_paths", "val_image_folders"),
        )
        for key, files, folders in sets:
            if name := self._get(f"data.{key}"):
                # In EasyR1, image paths are relative to the working directory by default.
                values |= {files: [name], folders: [self._get("data.image_dir") or "."]}
        return values

    def _template(self) -> str | None:
        name = self._get("data.format_prompt")
        if name and (example := _absent_example(name, "format_prompt")) in TEMPLATES:
            return self._replace_example(name, example)
        return name

    def _reward(self) -> list[str] | None:
        name = self._get("worker.reward.reward_function")
        file = (name or "").partition(".py")[0] + ".py"
        if name and (example := _absent_example(file, "reward_function", "score_function")) in _EXAMPLE_REWARDS:
            return [self._replace_example(file, _EXAMPLE_REWARDS[example])]
        return [name] if name else ["accuracy"]

    def _reward_type(self, rewards: list[str]) -> str | None:
        kind, file = self._get("worker.reward.reward_type"), self._get("worker.reward.reward_function")
        if file and rewards != [file]:
            return None  # reward_type describes the example file, which a built-in reward replaces
        # Release 0.3.0, the last with score_function, scored one reply per call.
        is_first_release = (
            file and "score_function" in self._given.places["worker.reward.reward_function"].spelling
        )
        return "sequential" if kind == "function" or (is_first_release and not kind) else kind

    def _replace_example(self, theirs: str, ours: str) -> str:
        message = f"EasyR1's {theirs} does not exist, so the built-in equivalent, {ours}, is used."
        self._findings.append(
            Finding("note", "example-replaced", message, "To use EasyR1's file, run from EasyR1's folder.")
        )
        return ours

    def _actor(self) -> dict[str, Any]:
        values: dict[str, Any] = {"beta": 0} if self._get("algorithm.disable_kl") else {}
        size = self._get("worker.actor.micro_batch_size_per_device_for_update")
        if self._get("worker.actor.dynamic_batching"):
            width = self._get("data.max_prompt_length", int) + self._get("data.max_response_length", int)
            values["pack_max_length"] = size * width
        else:
            values["per_device_train_batch_size"] = size
        if rank := self._get("worker.actor.model.lora.rank"):
            values |= {
                "use_peft": True,
                "lora_r": rank,
                "lora_alpha": self._get("worker.actor.model.lora.alpha"),
                "lora_target_modules": [
                    n.strip() for n in self._get("worker.actor.model.lora.target_modules").split(",")
                ],
                "lora_exclude_modules": self._get("worker.actor.model.lora.exclude_modules"),
            }
        values["fsdp_size"] = max(0, self._get("worker.actor.fsdp.fsdp_size")) or None
        values["fsdp_reduce_dtype"] = "bf16" if self._is_bf16("worker.actor.fsdp.mp_reduce_dtype") else "fp32"
        stored, computed = (self._is_bf16(f"worker.actor.fsdp.{key}") for key in ("torch_dtype", "mp_param_dtype"))
        # None means bf16 on an accelerator, as in EasyR1, and fp32 on the CPU.
        return values | {"bf16": False if not computed else stored or None}

    def _is_bf16(self, key: str) -> bool:
        name = self._get(key) or "fp32"
        if name not in _IS_BF16:
            raise self._given.error(key, "setting-unsupported", "only bf16 and fp32 are supported", "Use bf16.")
        return _IS_BF16[name]

    def _optimizer(self) -> dict[str, Any]:
        first, second = self._get("worker.actor.optim.betas")
        steps, schedule = (
            self._get("worker.actor.optim.lr_warmup_steps"),
            self._get("worker.actor.optim.lr_scheduler_type"),
        )
        values = {"adam_beta1": first, "adam_beta2": second, "lr_scheduler_type": schedule, "warmup_steps": steps}
        if steps is None:
            values["warmup_ratio"] = self._get("worker.actor.optim.lr_warmup_ratio")
        if floor := self._get("worker.actor.optim.min_lr_ratio"):
            if schedule == "cosine":
                return values | {
                    "lr_scheduler_type": "cosine_with_min_lr",
                    "lr_scheduler_kwargs": {"min_lr_rate": floor},
                }
            message = "worker.actor.optim.min_lr_ratio has no effect: the schedule is not cosine."
            self._findings.append(Finding("note", "setting-no-effect", message, "Remove it."))
        return values

    def _rollout(self) -> dict[str, Any]:
        key, names = "worker.rollout.val_override_config", ("n", "temperature", "top_p", "top_k")
        own = self._get(key)
        if others := own.keys() - set(names):
            raise self._given.error(
                key,
                "setting-unsupported",
                f"{', '.join(others)} cannot be set separately for validation",
                f"Use only {', '.join(names)}.",
            )
        values = {f"val_{name}": own.get(name, self._get(f"worker.rollout.{name}", float)) for name in names[1:]}
        values["val_num_generations"] = own.get("n", 1)
        values["use_vllm"] = self._get("worker.rollout.name") == "vllm"
        if self._get("worker.rollout.ignore_eos"):
            values["min_completion_length"] = self._get("data.max_response_length", int)
        return values

    def _trainer(self) -> dict[str, Any]:
        def positive(name: str) -> int | None:
            return max(0, self._get(f"trainer.{name}")) or None

        folder = Path(
            "checkpoints", self._get("trainer.project_name", str), self._get("trainer.experiment_name", str)
        )
        return {
            "output_dir": self._get("trainer.save_checkpoint_path") or str(folder),
            "resume_from_checkpoint": self._get("trainer.load_checkpoint_path")
            or self._get("trainer.find_last_checkpoint"),
            "eval_steps": positive("val_freq"),
            "save_strategy": "steps",
            "save_steps": positive("save_freq") or _AT_THE_END_ONLY,
            "save_total_limit": positive("save_limit"),
        }
