from transformers import AutoModelForCausalLM

from vlm_grpo.models.adapter import Adapter


class TextAdapter(Adapter):
    """Causal language models whose logits are their head's output and nothing more."""

    model_types = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
    auto_class = AutoModelForCausalLM
    media_kinds = ()
    turn_end_tokens = ("<|im_end|>", "<|eot_id|>")
