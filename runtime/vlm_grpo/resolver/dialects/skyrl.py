"""SkyRL's settings, translated into ours."""

import math
from collections.abc import Mapping, Set
from typing import Any

from pydantic import PositiveInt

from vlm_grpo.config.episode_settings import BUILT_IN, NO_ENVIRONMENT
from vlm_grpo.config.vllm_settings import VllmSettings
from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.dialects.keys import Given
from vlm_grpo.resolver.dialects.skyrl_keys import (
    ALGORITHM,
    CORRECTION,
    ENGINE,
    FSDP,
    LORA,
    OPTIMIZER,
    SAMPLING,
    VAL_SAMPLING,
)

# Behaviour that is fixed in SkyRL, so it has no key there.
_FIXED = {"advantage_epsilon": 1e-6, "decay_biases_and_norms": True, "skip_overlong_prompts": True}
_ESTIMATORS = {"grpo": "grpo", "rloo": "rloo", "reinforce++": "reinforce_plus_plus"}
_LOSSES = {"regular": "default", "dual_clip": "default", "gspo": "gspo_token", "cispo": "cispo", "sapo": "sapo"}
_AVERAGES = {"token_mean": "token", "token_mean_legacy": "token", "sequence_mean": "seq"}
_AT_THE_END_ONLY = 10**9


def translate_skyrl(given: Given, findings: list[Finding], set_elsewhere: Set[str]) -> dict[str, Any]:
    """`set_elsewhere` names the settings that flags, a recipe or a flat file set."""
    translation = _Translation(given, findings)
    return {
        **_FIXED,
        **given.direct(),
        **translation.policy(),
        **translation.loss(),
        **translation.regularisers(),
        **translation.importance_weights(),
        **translation.generator(),
        **translation.environment(set_elsewhere),
        **translation.trainer(),
    }


class _Translation:
    def __init__(self, given: Given, findings: list[Finding]) -> None:
        self._given, self._get, self._findings = given, given.get, findings

    def _chosen(self, key: str, ours: Mapping[str, str]) -> str:
        if (name := self._get(key)) not in ours:
            fix = f"Use one of: {', '.join(ours)}."
            raise self._given.error(key, "setting-unsupported", "the trainer has no such method", fix)
        return ours[name]

    def _note_unused(self, reason: str, *keys: str) -> None:
        for key in filter(self._given.values.__contains__, keys):
            note = Finding("note", "setting-no-effect", f"{key} has no effect: {reason}.", "Remove it.")
            self._findings.append(self._given.places[key].finding(note))

    def policy(self) -> dict[str, Any]:
        first, second = self._get(f"{OPTIMIZER}.adam_betas")
        rank = self._get(f"{LORA}.rank")
        batch, part = (self._get(f"trainer.{name}_batch_size", PositiveInt) for name in ("train", "policy_mini"))
        updates = math.ceil(batch / part) * self._get("trainer.update_epochs_per_batch", PositiveInt)
        return {
            "engine": "fsdp",
            "fsdp_size": max(0, self._get(f"{FSDP}.fsdp_size")) or None,
            "bf16": None if self._get("trainer.bf16") else False,
            "use_peft": rank > 0,
            "lora_r": rank or None,
            "adam_beta1": first,
            "adam_beta2": second,
            # SkyRL's schedule advances at every update, and ours at every step.
            "warmup_steps": math.ceil(self._get(f"{OPTIMIZER}.num_warmup_steps") / updates),
        }

    def loss(self) -> dict[str, Any]:
        values: dict[str, Any] = {
            "adv_estimator": self._chosen(f"{ALGORITHM}.advantage_estimator", _ESTIMATORS),
            "loss_type": self._chosen(f"{ALGORITHM}.policy_loss_type", _LOSSES),
            "loss_avg_mode": self._chosen(f"{ALGORITHM}.loss_reduction", _AVERAGES),
            "online_filtering": bool(self._get(f"{ALGORITHM}.dynamic_sampling.type")),
        }
        if values["adv_estimator"] != "grpo":
            self._note_unused("the estimator is not grpo", f"{ALGORITHM}.grpo_norm_by_std")
        elif not self._get(f"{ALGORITHM}.grpo_norm_by_std"):
            values["adv_estimator"] = "dr_grpo"
        if self._get(f"{ALGORITHM}.policy_loss_type") == "dual_clip":
            values["clip_ratio_dual"] = self._get(f"{ALGORITHM}.clip_ratio_c")
        else:
            self._note_unused("the loss is not dual_clip", f"{ALGORITHM}.clip_ratio_c")
        bounds = [f"{ALGORITHM}.cispo.cispo_eps_clip_{side}" for side in ("low", "high")]
        if values["loss_type"] == "cispo":
            values["epsilon"], values["epsilon_high"] = map(self._get, bounds)
            self._note_unused(
                "cispo has its own bounds", f"{ALGORITHM}.eps_clip_low", f"{ALGORITHM}.eps_clip_high"
            )
        else:
            self._note_unused("the loss is not cispo", *bounds)
        if self._get(f"{ALGORITHM}.loss_reduction") == "token_mean_legacy":
            message = "token_mean_legacy is read as token_mean, so the loss does not depend on the micro-batches."
            self._findings.append(Finding("note", "settings-inferred", message, "None needed."))
        return values

    def regularisers(self) -> dict[str, Any]:
        in_loss, in_reward = (self._get(f"{ALGORITHM}.use_kl_{place}") for place in ("loss", "in_reward"))
        if in_loss and in_reward:
            key, fix = f"{ALGORITHM}.use_kl_in_reward", f"Add {ALGORITHM}.use_kl_loss=false."
            raise self._given.error(key, "settings-conflict", "the KL penalty is already in the loss", fix)
        estimator = self._get(f"{ALGORITHM}.kl_estimator_type")
        # SkyRL caps k3 at 10.
        values = {"kl_penalty": "low_var_kl" if estimator == "k3" else estimator, "use_kl_loss": not in_reward}
        if not (in_loss or in_reward):
            values |= {"beta": 0}
            self._note_unused("the KL penalty is off", f"{ALGORITHM}.kl_loss_coef")
        elif in_loss and self._get(f"{ALGORITHM}.kl_ctrl.type", str) != "fixed":
            values |= {"kl_type": "fixed"}
            self._note_unused("SkyRL adapts only a KL penalty in the reward", f"{ALGORITHM}.kl_ctrl.type")
        if self._get(f"{ALGORITHM}.use_entropy_loss"):
            return values | {"entropy_coef": self._get(f"{ALGORITHM}.entropy_loss_coef")}
        self._note_unused("use_entropy_loss is off", f"{ALGORITHM}.entropy_loss_coef")
        return values

    def importance_weights(self) -> dict[str, Any]:
        caps = {level: f"{CORRECTION}.{level}_tis_ratio_clip_high" for level in ("token", "sequence")}
        caps["use_tis"] = f"{ALGORITHM}.tis_imp_ratio_cap"
        kind = "use_tis" if self._get(f"{ALGORITHM}.use_tis") else self._get(f"{CORRECTION}.tis_ratio_type")
        self._note_unused("this kind of importance weight is off", *(caps[one] for one in caps if one != kind))
        if not kind:
            return {}
        level = "sequence" if kind == "sequence" else "token"
        return {"rollout_is_level": level, "rollout_is_threshold": [self._get(caps[kind]), 0]}

    def generator(self) -> dict[str, Any]:
        values: dict[str, Any] = {"use_vllm": True, "vllm_engine_kwargs": {}}
        for name, value in self._get(f"{ENGINE}.engine_init_kwargs").items():
            if f"vllm_{name}" in VllmSettings.model_fields:
                values[f"vllm_{name}"] = value
            else:
                values["vllm_engine_kwargs"][name] = value
        key = f"{ALGORITHM}.temperature"
        if self._get(key) not in (None, self._get(f"{SAMPLING}.temperature", float)):
            problem = "the learner always uses the sampler's temperature"
            raise self._given.error(key, "setting-unsupported", problem, "Remove it.")
        reply = self._get(f"{SAMPLING}.max_generate_length", int)
        if self._get(f"{VAL_SAMPLING}.max_generate_length") not in (None, reply):
            self._note_unused("validation uses the limit of training", f"{VAL_SAMPLING}.max_generate_length")
        # SkyRL validates greedily only if no key of this section is set.
        if any(key.startswith(VAL_SAMPLING) for key in self._given.values):
            values["val_temperature"] = self._given.values.get(f"{VAL_SAMPLING}.temperature", 1.0)
        if longest_input := self._get("generator.max_input_length"):
            values["max_episode_length"] = longest_input + reply
        key = "generator.chat_template.name_or_path"
        source = self._get("generator.chat_template.source")
        if not self._get(key):
            self._note_unused("no template is named", "generator.chat_template.source")
        elif source == "name":
            fix = "Save the template as a file, and set generator.chat_template.source=file."
            raise self._given.error(key, "setting-unsupported", "SkyRL's named templates are not included", fix)
        return values | {"chat_template": self._get(key)}

    def environment(self, set_elsewhere: Set[str]) -> dict[str, Any]:
        key = "environment.env_class"
        if (name := self._get(key)) is None or "env" in set_elsewhere:
            return {}
        if "env_classes" in set_elsewhere:
            self._note_unused("with env_classes, each row needs its own env_class", key)
            return {}
        if name in BUILT_IN:
            message = f"Every row runs in {name}, even if its own env_class names another environment."
            fix = f"If the rows have different environments, remove {key}."
            self._findings.append(Finding("note", "settings-inferred", message, fix))
            return {"env": name}
        if "reward_funcs" in set_elsewhere:
            return {"env": NO_ENVIRONMENT}
        if name == "gsm8k":
            return {"env": NO_ENVIRONMENT, "reward_funcs": ["gsm8k"]}
        fix = "Name its class with --env FILE.py:Class. For a task of one turn, choose --reward_funcs instead."
        raise self._given.error(key, "env-unknown", "this environment is not built in", fix)

    def trainer(self) -> dict[str, Any]:
        def positive(name: str) -> int | None:
            return max(0, self._get(f"trainer.{name}")) or None

        mode, path = self._get("trainer.resume_mode"), self._get("trainer.resume_path")
        if mode != "from_path":
            self._note_unused("resume_mode is not from_path", "trainer.resume_path")
        elif not path:
            problem, fix = "no checkpoint is named", "Add trainer.resume_path."
            raise self._given.error("trainer.resume_mode", "setting-missing", problem, fix)
        if steps := self._get("trainer.max_training_steps", int | None):
            message = f"The run has {steps} steps. SkyRL would stop earlier if trainer.epochs ended first."
            fix = "If the epochs have fewer steps, remove trainer.max_training_steps."
            self._findings.append(Finding("warning", "settings-inferred", message, fix))
        no_validation: dict[str, Any] = {}
        if not positive("eval_interval"):
            no_validation = {"val_file_paths": None}
            self._note_unused("eval_interval turns validation off", "data.val_data")
        return {
            **no_validation,
            "output_dir": self._get("trainer.ckpt_path") or f"~/ckpts/{self._get('trainer.run_name', str)}",
            "resume_from_checkpoint": path if mode == "from_path" else mode == "latest",
            "eval_steps": positive("eval_interval"),
            "save_strategy": "steps",
            "save_steps": positive("ckpt_interval") or _AT_THE_END_ONLY,
            "save_total_limit": positive("max_ckpts_to_keep"),
            "pack_max_length": positive("max_tokens_per_microbatch"),
            "val_generations_to_log": positive("num_logger_eval_samples"),
        }
