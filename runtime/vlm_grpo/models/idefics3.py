from vlm_grpo.models.adapter import Adapter


class Idefics3Adapter(Adapter):
    """SmolVLM, SmolVLM2 and Idefics3."""

    model_types = ("idefics3", "smolvlm")
    tower = ("model.vision_model",)
    projector = ("model.connector",)
    pixel_inputs = ("pixel_values", "pixel_attention_mask")
    turn_end_tokens = ("<end_of_utterance>",)
