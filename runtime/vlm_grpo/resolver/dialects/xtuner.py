"""An XTuner config, translated into our settings. The defaults here are XTuner's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.dialects.xtuner_file import run_config
from vlm_grpo.resolver.dialects.xtuner_reader import ConfigObject, Translated
from vlm_grpo.resolver.dialects.xtuner_tasks import translate_tasks
from vlm_grpo.resolver.layers import Layers, Place

# Behaviour that is fixed in XTuner, so it has no field there.
_FIXED = {
    "engine": "fsdp",
    "use_vllm": True,
    "loss_avg_mode": "token",
    "lr_scheduler_type": "constant",
    "decay_biases_and_norms": True,
    "skip_overlong_prompts": True,
}
_ESTIMATORS = {"GRPOAdvantageConfig": "grpo", "RLOOAdvantageConfig": "rloo"}


def is_xtuner(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def add_xtuner(layers: Layers, path: Path, flags: Mapping[str, Any]) -> None:
    """Runs the file. `flags` are the settings on the command line, which can replace the file's callbacks."""
    result = Translated(str(path), dict(_FIXED))
    trainer = ConfigObject(run_config(path), Place("trainer", str(path)), result)
    trainer.require("RLColocateTrainerConfig", "RLDisaggregatedTrainerConfig")
    worker, rollout = trainer.child("train_worker_cfg", "WorkerConfig"), trainer.child("rollout_config")
    _trainer(trainer, worker)
    _outputs(trainer)
    _resources(trainer)
    models = _model(worker)
    _optimizer(worker)
    _loss(trainer, worker.child("loss_cfg", "GRPOLossConfig"))
    _rollout(trainer, rollout)
    _sharding(worker.child("fsdp_cfg", "FSDPConfig"), rollout, models)
    findings = translate_tasks(trainer, flags)
    layers.add(result.values, result.places)
    layers.defaults, layers.project = result.values.keys() - result.places.keys(), "XTuner"
    layers.findings += [*findings, *result.findings_on_unread_fields(), *_balancing_loss(result)]


def _trainer(trainer: ConfigObject, worker: ConfigObject) -> None:
    model = trainer.get("load_from", kind=str)
    if worker.get("load_from", model, str) != model:
        raise worker.field_refusal(
            "load_from", "the trainer's load_from is another model", "Name the same model in both."
        )
    if worker.get("ref_load_from", None, str | None) not in (None, model):
        raise worker.field_refusal("ref_load_from", "the reference model is the starting model", "Remove it.")
    trainer.copy("load_from", "model_name_or_path")
    trainer.set("prompts_per_step", trainer.get("train_batch_size"), "train_batch_size")
    trainer.copy("total_epochs", "num_train_epochs")
    trainer.copy("total_train_steps", "max_steps")
    trainer.copy("seed", default=42)
    worker.copy("optimizer_steps")
    worker.copy("pack_max_length")
    worker.copy("sp_size", "sequence_parallel_size")


def _outputs(trainer: ConfigObject) -> None:
    def positive(name: str, setting: str) -> None:
        trainer.set(setting, max(0, trainer.get(name, 0, int | None) or 0) or None, name)

    trainer.copy("work_dir", "output_dir")
    trainer.set("resume_from_checkpoint", trainer.get("auto_resume", False, bool) or None, "auto_resume")
    trainer.child("load_checkpoint_cfg")
    positive("checkpoint_interval", "save_steps")
    positive("checkpoint_maxkeep", "save_total_limit")
    positive("hf_interval", "hf_interval")
    positive("hf_max_keep", "hf_max_keep")
    trainer.copy("checkpoint_no_save_optimizer", "save_only_model")
    tracker = trainer.get("exp_tracker", "tensorboard", Literal["tensorboard", "jsonl"])
    trainer.set("report_to", [] if tracker == "jsonl" else [tracker], "exp_tracker")
    trainer.copy("debug_train")
    trainer.copy("debug_rollout")
    trainer.set("debug_rollout_dir", trainer.get("debug_rollout_dir", None) or None, "debug_rollout_dir")
    if trainer.get("debug_rollout", False, bool):  # nothing is trained, so there is nothing to export
        trainer.set("hf_interval", None, "hf_interval")


def _resources(trainer: ConfigObject) -> None:
    resources = trainer.child("train_resources" if "train_resources" in trainer.fields else "resources")
    is_npu = resources.get("accelerator", "GPU", Literal["GPU", "NPU"]) == "NPU"
    workers = resources.get("num_workers", 1, PositiveInt)
    nodes = math.ceil(workers / resources.get("num_accelerators_per_node", 16 if is_npu else 8, PositiveInt))
    if workers % nodes:
        raise resources.field_refusal("num_workers", f"it does not divide among {nodes} nodes", "Use whole nodes.")
    resources.set("accelerator", "npu" if is_npu else None, "accelerator")
    resources.set("nnodes", nodes, "num_workers")
    resources.set("nproc_per_node", workers // nodes, "num_workers")


def _model(worker: ConfigObject) -> list[ConfigObject]:
    """Returns the configs of the model and its parts."""
    model = worker.child("model_cfg")  # its class names an architecture, which we read from the model's files
    model.copy("freeze_vision", "freeze_vision_tower")
    model.copy("freeze_projector")
    model.copy("freeze_language", "freeze_language_model")
    return [model, *map(model.child, ("text_config", "vision_config", "projector_config"))]


def _optimizer(worker: ConfigObject) -> None:
    optimizer = worker.child("optim_cfg", "AdamWConfig")
    optimizer.copy("lr", "learning_rate", 1e-5)
    optimizer.copy("max_grad_norm")
    optimizer.copy("weight_decay", default=0.01)
    optimizer.copy("eps", "adam_epsilon")
    optimizer.copy("swap_optimizer", "offload_optimizer")
    for number, beta in enumerate(optimizer.get("betas", (0.9, 0.95), tuple[float, float]), start=1):
        optimizer.set(f"adam_beta{number}", beta, "betas")


def _loss(trainer: ConfigObject, loss: ConfigObject) -> None:
    estimator = trainer.child("advantage_estimator_config", *_ESTIMATORS)
    trainer.set("adv_estimator", _ESTIMATORS.get(estimator.kind, "grpo"), "advantage_estimator_config")
    estimator.copy("eps", "advantage_epsilon", 1e-8)
    policy = loss.child("policy_loss_cfg")
    policy.copy("cliprange_low", "epsilon")
    policy.copy("cliprange_high", "epsilon_high")
    policy.copy("clip_ratio_c", "clip_ratio_dual", 3.0)
    policy.copy("log_prob_diff_min")
    policy.copy("log_prob_diff_max")
    loss.copy("chunk_size", "logprob_chunk_size")
    weight, kind = loss.get("kl_loss_coef", 1e-3), loss.get("kl_loss_type", None, str | None)
    loss.set("beta", weight if loss.get("use_kl_loss", False, bool) else 0, "use_kl_loss")
    loss.set("kl_penalty", "low_var_kl" if kind == "k3" else kind, "kl_loss_type")  # XTuner caps k3 at 10
    weights = loss.child("rollout_is", "RolloutImportanceSampling")
    for name in ("level", "mode", "threshold", "mask_threshold", "veto_threshold"):
        weights.copy(f"rollout_is_{name}")


def _rollout(trainer: ConfigObject, rollout: ConfigObject) -> None:
    rollout.copy("dtype", "vllm_dtype", "bfloat16")
    rollout.copy("tensor_parallel_size", "vllm_tensor_parallel_size")
    rollout.copy("gpu_memory_utilization", "vllm_gpu_memory_utilization")
    rollout.copy("context_length", "vllm_max_model_len")
    rollout.copy("enable_return_routed_experts", "routing_replay")
    endpoint = trainer.child("rollout_endpoint_config")
    kind = endpoint.get("kind", "worker_local", Literal["worker_local", "worker_http", "worker_extern"])
    fields: tuple[tuple[str, str, str, Any], ...] = (
        ("worker_http", "worker_http_router_host", "vllm_gateway_host", None),
        ("worker_http", "worker_http_router_port", "vllm_gateway_port", 8081),
        ("worker_extern", "base_url", "vllm_router_url", None),
    )
    for used_by, name, setting, default in fields:
        value = endpoint.get(name, default)
        if kind == used_by:
            endpoint.set(setting, value, name)


def _sharding(fsdp: ConfigObject, rollout: ConfigObject, models: list[ConfigObject]) -> None:
    largest = max([fsdp, *models], key=lambda one: one.get("ep_size", 1, PositiveInt))
    largest.copy("ep_size", "expert_parallel_size")
    fsdp.copy("cpu_offload", "fsdp_cpu_offload")
    fsdp.copy("reshard_after_forward", "fsdp_full_shard")
    fsdp.copy("hsdp_sharding_size", "fsdp_size")
    fsdp.set("gradient_checkpointing", fsdp.get("recompute_ratio", 1.0, float) > 0, "recompute_ratio")
    # The sampler and the learner always use the same head here.
    in_fp32 = [one.get("fp32_lm_head", False, bool) for one in (fsdp, rollout)]
    fsdp.set("fp32_lm_head", any(in_fp32), "fp32_lm_head")


def _balancing_loss(result: Translated) -> list[Finding]:
    """XTuner's MoE models have this loss unless the file turns it off."""
    is_moe = any("MoE" in one.kind for one in result.objects)
    if not is_moe or any("balancing_loss_cfg" in one.fields for one in result.objects):
        return []
    message = "XTuner's default load-balancing loss for the routers is not added."
    fix = "To compare with an XTuner run, set model_cfg.text_config.balancing_loss_cfg = None there."
    return [Finding("warning", "setting-no-effect", message, fix, result.path)]
