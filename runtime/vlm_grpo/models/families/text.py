from transformers import AutoModelForCausalLM

from vlm_grpo.models.families.base import ModelFamily


class TextFamily(ModelFamily):
    """Causal language models whose logits are the unmodified output of their head."""

    model_types = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
    auto_class = AutoModelForCausalLM
    media_kinds = ()
    turn_end_tokens = ("<|im_end|>", "<|eot_id|>")
