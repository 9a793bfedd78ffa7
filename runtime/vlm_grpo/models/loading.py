"""Loading the policy and its reference."""

import hashlib
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import InternVLForConditionalGeneration
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_grpo.config.components import PolicyConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.models.attention import use_planned_attention
from vlm_grpo.models.device import Placement
from vlm_grpo.models.distribution import TokenDistribution
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.families import original_internvl
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.file_layout import safetensors_files, unused_tensors
from vlm_grpo.models.fp32_head import Fp32Head
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.quantization import quantizable_layers, quantize
from vlm_grpo.models.routing import Routing, routers_of
from vlm_grpo.models.runner import ModelRunner
from vlm_grpo.models.source import ModelSource, reading_model
from vlm_grpo.models.stored_weights import attach_files, is_placeholder, sample_values
from vlm_grpo.models.varlen import has_windowed_attention, use_windowed_attention

# With one of these, from_pretrained reads other files or changes their values.
_OWN_LOADING = ("variant", "subfolder", "use_safetensors", "gguf_file", "key_mapping", "device_map")


def load_weights(
    config: PolicyConfig,
    source: ModelSource,
    placement: Placement,
    as_stored: bool = False,
    keep_4bit: bool = False,
) -> Any:
    """The model on the host, in evaluation mode: dropout stays off throughout training.

    With `keep_4bit`, a QLoRA adapter gets the 4-bit base model that it was trained on. Such a model only samples.
    """
    with reading_model(source.weights):
        model = _checked_model(config, source, placement, **{"dtype": "auto"} if as_stored else {})
        for lora in source.loras:
            from vlm_grpo.models.lora import load_lora

            model = load_lora(model, lora, keep_4bit and lora == source.loras[-1])
    return _prepared(model, config, source)


def _checked_model(config: PolicyConfig, source: ModelSource, placement: Placement, **options: Any) -> Any:
    # By default, transformers fetches compiled kernels from the Hub, and picks their inference versions.
    kwargs = {"use_kernels": False, **config.model_init_kwargs, **source.hub_kwargs, "dtype": placement.dtype}
    if placement.attention:
        kwargs["attn_implementation"] = placement.attention
    kwargs |= options
    model, loading = _from_pretrained(source, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs)
    if absent := sorted({*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}):
        message = (
            f"{len(absent)} weights are missing or have the wrong shape, such as {absent[0]}. "
            "They would be initialised randomly."
        )
        raise InputError("weights-missing", message, "Download or export the model again.", source.weights)
    return model


def _prepared(model: Any, config: PolicyConfig, source: ModelSource) -> Any:
    _record_tying(model)
    source.family.prepare_model(model)
    if config.fp32_lm_head:
        model.set_output_embeddings(Fp32Head(model.get_output_embeddings()))
    return model.eval()


def load_unused_tensors(model: Any, source: ModelSource) -> dict[str, Tensor]:
    """The tensors in the model's files that transformers does not load.

    Call this before LoRA renames any layer.
    """
    if source.is_original_internvl:
        return {}
    with reading_model(source.weights):
        return unused_tensors(model, safetensors_files(source.weights, source.hub_kwargs))


def load_for_sharding(config: PolicyConfig, source: ModelSource, placement: Placement) -> Any:
    """Builds the model on the meta device, and leaves its weights in their files for the engine to read.

    If they cannot be read by rows, the complete model is loaded, in the dtype of its files if that loses no
    precision. The engine upcasts each weight when it shards the weight.
    """
    if _is_stored_as_used(config, source):
        with reading_model(source.weights):
            if files := safetensors_files(source.weights, source.hub_kwargs):
                model = _checked_model(config, source, placement, device_map="meta")
                if attach_files(model, files):
                    return _prepared(model, config, source)
    if placement.dtype == torch.float32 and not source.loras:
        model = load_weights(config, source, placement, as_stored=True)
        if all(buffer.dtype == torch.float32 for buffer in model.buffers() if buffer.is_floating_point()):
            return model
        del model
    return load_weights(config, source, placement)


def _is_stored_as_used(config: PolicyConfig, source: ModelSource) -> bool:
    return not (
        source.loras
        or source.is_original_internvl
        or any(name in config.model_init_kwargs for name in (*_OWN_LOADING, "quantization_config"))
        or getattr(source.family.config, "quantization_config", None)
        or not type(source.family).prepare_model.__module__.startswith("vlm_grpo.")  # it may change the weights
    )


def fingerprint(model: Any) -> str:
    """Identifies a starting model by a sample of every weight, independently of its path and precision."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(sample_values(weight).bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def make_policy(config: PolicyConfig, model: Any, encoder: Encoder, placement: Placement) -> Policy:
    family = encoder.family
    frozen_parts = config.frozen_parts
    _require_parts(model, family, frozen_parts)
    lora = None
    if config.use_peft:
        from vlm_grpo.models.lora import add_lora

        in_4_bits = quantizable_layers(model, family) if config.load_in_4bit else []
        torch.manual_seed(config.seed)
        lora = add_lora(model, family, config.lora)
        quantize(model, in_4_bits)
    else:
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.is_floating_point() and family.part_of(name) not in frozen_parts)
    model.to(placement.device).eval()
    if config.gradient_checkpointing:
        _checkpoint_activations(model)
    shares_prompt = config.share_prompt and family.prompt_sharing_obstacle is None
    if shares_prompt:
        use_planned_attention(model, family)
        _freeze_dynamic_rope(model)
    # If attn_implementation is set and that kernel works, keep it.
    has_own_kernel = config.attn_implementation and config.attn_implementation == placement.attention
    if placement.varlen and family.has_windows and not has_own_kernel:
        use_windowed_attention(model, placement.varlen)
    distribution = TokenDistribution(
        config.temperature,
        tuple(sorted(family.placeholder_ids())),
        encoder.end_ids,
        config.min_completion_length,
    )
    runner = ModelRunner(model, family)
    features = FeatureStore(runner, config.vision_cache_mb << 20)
    shares_media = config.share_prompt and family.shares_media
    if config.routing_replay and not routers_of(model):
        message = f"routing_replay finds no supported MoE router in this {model.config.model_type} model."
        raise InputError(
            "setting-unsupported",
            message,
            "Remove --routing_replay. It supports the MoE models of Qwen3, Qwen3-VL and Qwen3.5.",
        )
    routing = Routing(model) if config.routing_replay else None
    return Policy(
        runner, distribution, features, shares_prompt, shares_media, lora, routing, varlen=placement.varlen
    )


def make_reference(policy: Policy, start: Any | None) -> Policy:
    """The policy as it was at the start. `start` is a second copy of those weights, which LoRA does not need."""
    if start is None:
        reference = replace(policy, routing=None, active=policy.lora.disable_adapter)
    else:
        for own, trained in zip(start.parameters(), policy.model.parameters(), strict=True):
            own.requires_grad_(False)
            shares_memory = not (trained.requires_grad or is_placeholder(trained))
            own.data = trained.data if shares_memory else own.data.to(policy.device)
        start.to(policy.device)
        if policy.shares_prompt:
            use_planned_attention(start, policy.family)
        if policy.varlen and has_windowed_attention(policy.model):
            use_windowed_attention(start, policy.varlen)
        reference = replace(policy, routing=None, runner=ModelRunner(start, policy.family))
    if policy.trains_vision:
        reference.features = FeatureStore(reference.runner, policy.features.cache_bytes)
    return reference


def _from_pretrained(source: ModelSource, **options: Any) -> Any:
    if not source.is_config_repaired:
        return source.family.auto_class.from_pretrained(source.weights, **options)
    config = source.family.config  # this config already includes the overrides
    options = {key: value for key, value in options.items() if key == "dtype" or not hasattr(config, key)}
    if not source.is_original_internvl:
        return source.family.auto_class.from_pretrained(source.weights, config=config, **options)
    if not (files := safetensors_files(source.weights, source.hub_kwargs)):
        raise OSError("it has no safetensors files; `vlm-grpo checkpoint export` converts other formats")
    tensors = original_internvl.converted_tensors({k: v for file in files for k, v in load_file(file).items()})
    model, loading = InternVLForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=tensors, **options
    )
    model.generation_config = source.generation_config or model.generation_config
    return model, loading


def _record_tying(model: Any) -> None:
    """Records in the config whether the head is tied to the embeddings.

    When vLLM starts without weight files, it has only the config. InternVL's config defaults to tied weights, but
    its published weights have a separate head.
    """
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _require_parts(model: Any, family: ModelFamily, frozen_parts: set[str]) -> None:
    present = {family.part_of(name) for name, _ in model.named_parameters()}
    if not present - frozen_parts:
        raise InputError("settings-conflict", "Every part of the model is frozen.", "Remove one freeze_* setting.")
    if family.media_kinds and family.has_tower and "tower" in frozen_parts - present:
        message = "The vision tower of this model cannot be identified, so it cannot be frozen."
        raise InputError(
            "setting-unsupported", message, "List the tower's modules in `tower`, in a --model_adapter file."
        )


def _freeze_dynamic_rope(model: Any) -> None:
    """Replaces dynamic RoPE, which InternVL3 uses, with the default RoPE.

    Dynamic RoPE reads the positions on the host in every pass, which a replayed step cannot do. It has an effect
    only beyond max_position_embeddings, and the encoder allows no sequence that long.
    """
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"


def _checkpoint_activations(model: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False})
    # Only reentrant checkpointing needs this hook, and it would pull frozen modules into the backward pass.
    model.disable_input_require_grads()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            # A layer checkpoints only in training mode. Its children, which apply dropout, stay in evaluation
            # mode.
            module.training = True
            if isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
