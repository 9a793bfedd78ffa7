"""Every setting, declared once. Flags, YAML keys, `--help` and the reference page come from here."""

import typing
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationInfo, field_validator

from vlm_grpo.config.algorithm_settings import (
    FilterSettings,
    KlSettings,
    MismatchSettings,
    ObjectiveSettings,
    UpdateSettings,
)
from vlm_grpo.config.engine_settings import EngineSettings
from vlm_grpo.config.episode_settings import EpisodeSettings
from vlm_grpo.config.fields import (
    ColonList,
    JsonObject,
    Numbers,
    Section,
    Strategy,
    Words,
    boolean_word,
    parse_json,
    setting,
)
from vlm_grpo.config.launch_settings import LaunchSettings
from vlm_grpo.config.vllm_settings import VllmSettings

Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "constant",
    "constant_with_warmup",
]


def _optimizer_name(name: Any) -> Any:
    return "adamw" if name in ("adamw_torch", "adamw_torch_fused", "adamw_hf") else name


def _tracker_names(value: Any) -> Any:
    names = value.split() if isinstance(value, str) else value
    return (
        [name for name in names if name not in ("none", "console", "file")] if isinstance(names, list) else names
    )


Trackers = Annotated[list[Literal["tensorboard", "wandb", "mlflow", "swanlab"]], BeforeValidator(_tracker_names)]


class ModelSettings(Section):
    """Model"""

    model_name_or_path: str | None = setting(None, "Hub name or folder of the model. Required.", free=True)
    processor_name_or_path: str | None = setting(None, "Take the processor from elsewhere.")
    chat_template: str | None = setting(None, "A Jinja file to use as the chat template.", free=True)
    base_model: str | None = setting(
        None, "When the model is a LoRA adapter: its base, in place of the one that it names.", free=True
    )
    model_revision: str | None = setting(None, "Hub branch, tag or commit.", free=True)
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.", free=True)
    model_init_kwargs: JsonObject = setting({}, "JSON keywords for the model's from_pretrained.")
    processor_kwargs: JsonObject = setting({}, 'JSON image-processor settings, as {"do_image_splitting": false}.')
    chat_template_kwargs: JsonObject = setting({}, 'JSON chat-template variables, as {"enable_thinking": false}.')
    max_pixels: int | None = setting(None, "Largest image area after resizing. Default: the model's.", ge=1)
    min_pixels: int | None = setting(None, "Smallest image area after resizing. Default: the model's.", ge=1)
    max_anyres_num: int | None = setting(None, "Most tiles of an InternVL image. Default: the model's.", ge=1)
    attn_implementation: Literal["sdpa", "eager", "flash_attention_2"] | None = setting(
        None, "Attention kernel of the vision tower and the plain path. Default: the model's.", free=True
    )
    bf16: bool | None = setting(None, "Compute in bfloat16, with fp32 master weights. Default: on CUDA only.")
    use_cpu: bool = setting(False, "Stay on the CPU even when there is an accelerator.", free=True)
    freeze_vision_modules: bool = setting(False, "Freeze the vision tower and the projector.")
    freeze_vision_tower: bool = setting(False, "Freeze the tower alone.")
    freeze_projector: bool = setting(False, "Freeze the projector alone.")
    freeze_language_model: bool = setting(False, "Freeze the language model.")
    model_adapter: str | None = setting(None, "FILE.py or FILE.py:Class of an adapter for the family.", free=True)


class LoraSettings(Section):
    """LoRA"""

    use_peft: bool = setting(False, "Train a LoRA adapter. The reference is the model without it.")
    lora_r: int = setting(16, "Rank.", ge=1)
    lora_alpha: int = setting(32, "The adapter's output is scaled by alpha / rank.", ge=1)
    lora_target_modules: Words = setting(
        [], "Name endings of linear layers, or all-linear (vision too). Default: the language model's layers."
    )
    lora_exclude_modules: str | None = setting(None, "A regular expression for whole layer names to leave out.")
    use_rslora: bool = setting(False, "Scale by alpha / sqrt(rank) instead.")


class DataSettings(Section):
    """Data"""

    data_file_paths: ColonList = setting(
        [], "Files, folders, meta files or Hub name@split, colon-separated. Required.", free=True
    )
    image_folders: ColonList = setting(
        [], "One image folder a file, colon-separated. Default: each file's own folder.", free=True
    )
    val_file_paths: ColonList = setting([], "Held-out files, colon-separated.", free=True)
    val_image_folders: ColonList = setting([], "One image folder a held-out file.", free=True)
    val_split_ratio: float = setting(0.0, "Share of the training rows to hold out instead.", ge=0, lt=1)
    task_type: str | None = setting(None, "Selects VLM-R1's question template: rec, ic or odLength.")
    question_template: str | None = setting(None, "Text with {Question} in it. Replaces the task's template.")
    format_prompt: str | None = setting(
        None, "A Jinja file with `content`, or math, r1v, dapo or android_gui.", free=True
    )
    prompt_key: str | None = setting(None, "Field of the question. Default: prompt, else problem.")
    answer_key: str | None = setting(None, "Field of the answer. Default: reward_model's, answer or solution.")
    image_key: str | None = setting(None, "Field of the images. Default: images, else image.")
    video_key: str | None = setting(None, "Field of the videos. Default: videos, else video.")
    video_fps: float = setting(2.0, "Frames to take from each second of video.", gt=0)
    video_max_frames: int = setting(256, "Most frames of one video.", ge=2)
    box_frame: Literal["pixels", "norm1000", "unit"] | None = setting(
        None, "Frame of the labels' boxes. Default: pixels, with a finding if they look otherwise."
    )
    max_prompt_length: int | None = setting(
        None, "Longest prompt, image tokens included. Prompts are never cut. Default: the model's limit.", ge=1
    )
    skip_bad_rows: bool = setting(False, "Leave out broken and overlong rows, and count them.", free=True)
    skip_overlong_prompts: bool = setting(False, "Leave out overlong rows only.")
    shuffle: bool = setting(True, "Take the rows in a new random order each epoch.")
    data_seed: int | None = setting(None, "Seed of the row order. Default: seed.", ge=0, lt=2**32)


class RewardSettings(Section):
    """Rewards"""

    reward_funcs: Words = setting(
        ["accuracy", "format"], "Built-in names or FILE.py:function. Their scores are summed.", min_length=1
    )
    reward_weights: Numbers = setting([], "One weight a reward. Default: 1 each.")
    task_reward: Words = setting(
        [], "The reward, or REWARD/PART, that accuracy goes by. Default: told from the names.", free=True
    )
    reward_method: ColonList = setting([], "How accuracy grades each file, colon-separated. Default: default.")
    reward_by_source: Annotated[dict[str, str], BeforeValidator(parse_json)] = setting(
        {}, 'JSON map from a row\'s data_source to its method, as {"my/sums": "gsm8k"}.'
    )
    reward_function_kwargs: JsonObject = setting({}, 'JSON keywords for the rewards, as {"format_weight": 0.2}.')
    reward_type: Literal["batch", "sequential"] | None = setting(
        None, "Whether an EasyR1 reward file takes all replies or one. Default: as the file shows.", free=True
    )
    labels_as_text: bool | None = setting(
        None, "Give an EasyR1 reward file each label as text. Default: only if it works no other way.", free=True
    )
    is_reward_customized_from_vlm_module: bool = setting(
        False, "With task_type rec: accuracy is the IoU of one box, and format asks for a box."
    )
    reply_box_frame: Literal["pixels", "resized", "norm1000", "unit"] | None = setting(
        None, "Frame of the model's boxes. Default: its family's."
    )
    judge_model: str = setting("qwen2.5:7b", "The model that the llm method asks at OPENAI_API_BASE.")
    judge_timeout: float = setting(30.0, "Seconds that the judge gets for one request.", gt=0, free=True)
    judge_retries: int = setting(3, "Further tries after a request fails.", ge=0, le=10, free=True)
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text that rewards see.")
    reward_timeout: float = setting(5.0, "Seconds that a built-in reward gets for one reply.", gt=0, free=True)
    reward_plugin_timeout: float = setting(
        600.0, "Seconds that a reward file gets to load, and for each batch.", gt=0, free=True
    )
    reward_workers: int | None = setting(
        None, "Most processes a rank for built-in rewards. Default: its share of the cores.", ge=1, free=True
    )
    reward_plugin_workers: int = setting(
        1, "Processes a rank for reward files. Each loads the files and scores some groups.", ge=1, free=True
    )


class SamplingSettings(Section):
    """Sampling"""

    num_generations: int = setting(8, "Completions a prompt: the group size.", ge=1)
    max_completion_length: int = setting(256, "Most new tokens a completion.", ge=1)
    min_completion_length: int = setting(0, "Tokens to sample before a reply may end.", ge=0)
    temperature: float = setting(1.0, "Applied by the sampler and the learner alike.", gt=0)
    top_p: float = setting(1.0, "Draw only from the likeliest tokens that hold this mass.", gt=0, le=1)
    top_k: int | None = setting(None, "Draw only from this many tokens. 0 and -1 mean all.", ge=-1)
    min_p: float | None = setting(None, "Draw only tokens with this share of the top probability.", ge=0, le=1)
    repetition_penalty: float = setting(1.0, "Above 1, tokens seen already are drawn less.", gt=0)


class BatchSettings(Section):
    """Batch"""

    prompts_per_step: int | None = setting(
        None, "Prompts a step over all ranks. Default: batch x ranks x accumulation / num_generations.", ge=1
    )
    per_device_train_batch_size: int | None = setting(
        None, "Completions in one forward pass. Default: 8, or one group with prompts_per_step.", ge=1, free=True
    )
    gradient_accumulation_steps: int = setting(
        1, "Micro-batches a step, without prompts_per_step.", ge=1, free=True
    )


class OptimizerSettings(Section):
    """Optimizer (AdamW)"""

    optim: Annotated[Literal["adamw", "adamw_bf16"], BeforeValidator(_optimizer_name)] = setting(
        "adamw", "adamw_bf16 saves a third of the memory: compensated updates in place of master weights."
    )
    learning_rate: float = setting(1e-6, "Peak learning rate.", ge=0, free=True)
    lr_scheduler_type: Schedule = setting("linear", "Schedule after the warm-up, as in transformers.")
    lr_scheduler_kwargs: JsonObject = setting({}, 'JSON keywords of the schedule, as {"min_lr_rate": 0.1}.')
    warmup_steps: int = setting(0, "Steps of linear warm-up.", ge=0)
    warmup_ratio: float = setting(0.0, "Warm-up as a share of all steps, when warmup_steps is 0.", ge=0, le=1)
    weight_decay: float = setting(0.0, "Applied to matrices, not to biases and norms.", ge=0)
    decay_biases_and_norms: bool = setting(False, "Apply it to those too, as EasyR1 does.")
    adam_beta1: float = setting(0.9, "Decay of the first moment.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, "Decay of the second moment.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "Added to the denominator.", gt=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm. 0 does not clip.", ge=0)
    max_sampler_gap: float | None = setting(
        None, "Stop if the first sampler_gap is above this. 0 never stops. Default: by precision.", ge=0, free=True
    )
    max_nonfinite_steps: int = setting(3, "Stop after this many skipped updates in a row.", ge=1, free=True)
    num_train_epochs: float = setting(3.0, "Passes over the data.", gt=0, free=True)
    max_steps: int = setting(-1, "Steps to train. When positive it replaces num_train_epochs.", ge=-1, free=True)
    seed: int = setting(42, "Seed of sampling and of new weights.", ge=0, lt=2**32)


class MemorySettings(Section):
    """Speed and memory (none changes the update beyond rounding)"""

    share_prompt: bool = setting(
        True, "Compute each image and prompt once a group. false is transformers' plain forward pass.", free=True
    )
    gradient_checkpointing: bool = setting(False, "Recompute activations in the backward pass.", free=True)
    pack_max_length: int | None = setting(None, "Most tokens in one forward pass.", ge=2, free=True)
    vision_cache_mb: int = setting(2048, "Host memory for the features of frozen vision.", ge=0, free=True)
    sampling_batch_size: int = setting(128, "Completions decoded together, in whole groups.", ge=1, free=True)
    replay_decoding: bool = setting(
        True, "The built-in sampler records its step and replays it: on CUDA, as a graph.", free=True
    )
    logprob_chunk_size: int = setting(512, "Tokens whose logits exist at one time.", ge=1, free=True)


class ValidationSettings(Section):
    """Validation on the held-out rows"""

    eval_strategy: Strategy = setting("steps", "When to validate, besides first and last.", free=True)
    eval_steps: int | None = setting(None, "Steps between validations.", ge=1, free=True)
    eval_on_start: bool = setting(True, "Validate before the first step.", free=True)
    val_only: bool = setting(False, "Validate the model, or the checkpoint to resume, and stop.", free=True)
    val_num_generations: int = setting(1, "Replies a row. Above 1, pass@k is reported.", ge=1, free=True)
    val_temperature: float = setting(0.0, "0 is greedy.", ge=0, free=True)
    val_top_p: float = setting(1.0, "As top_p.", gt=0, le=1, free=True)
    val_top_k: int = setting(-1, "As top_k.", ge=-1, free=True)
    val_max_rows: int | None = setting(None, "Validate on this many rows, evenly spread.", ge=1, free=True)
    val_generations_to_log: int = setting(0, "Replies to print at each validation.", ge=0, free=True)
    keep_best_checkpoint: bool = setting(
        False, "Save at the best held-out reward, and never prune that.", free=True
    )


class OutputSettings(Section):
    """Output"""

    output_dir: str | None = setting(None, "The run folder. Required.", free=True, min_length=1)
    run_name: str | None = setting(None, "A label for the display and the trackers.", free=True)
    resume_from_checkpoint: Annotated[bool | str | None, BeforeValidator(boolean_word)] = setting(
        None, "true, false or a checkpoint folder. Default: an unfinished run resumes.", free=True
    )
    resume_with_changes: bool = setting(
        False, "Resume with the optimizer's state although rows or settings have changed.", free=True
    )
    overwrite_output_dir: bool = setting(False, "Delete the run in output_dir and start again.", free=True)
    save_strategy: Strategy = setting("steps", "When to write checkpoints.", free=True)
    save_steps: int = setting(500, "Steps between checkpoints. The last step is saved too.", ge=1, free=True)
    save_minutes: float = setting(
        30.0,
        "Minutes after which a further checkpoint is due. Only the newest is kept. 0 is never.",
        ge=0,
        free=True,
    )
    save_total_limit: int | None = setting(None, "Newest checkpoints to keep. Default: all.", ge=1, free=True)
    save_only_model: bool = setting(False, "Leave the optimizer out. Such a run cannot resume.", free=True)
    save_rollouts_steps: int = setting(1, "Rollouts between files in rollouts/. 0 saves none.", ge=0, free=True)
    save_rollouts_gb: float = setting(
        20.0, "Disk budget of rollouts/. Fewer steps are saved to keep to it. 0 is no limit.", ge=0, free=True
    )
    hf_interval: int = setting(
        -1, "Steps between Hugging Face exports to hf-step-N. -1 is none.", ge=-1, free=True
    )
    hf_max_keep: int | None = setting(None, "Newest exports to keep. Default: all.", ge=1, free=True)
    debug_rollout: bool = setting(False, "Sample, score and save rollouts, without training.")
    debug_train: bool = setting(False, "Train on saved rollouts, without sampling.")
    debug_rollout_dir: str | None = setting(None, "Their folder. Default for saving: rollouts/.", free=True)
    report_to: Trackers = setting([], "Trackers, besides the console and metrics.jsonl.", free=True)
    project_name: str = setting("vlm-grpo", "The project in those trackers.", free=True)
    logging_steps: int = setting(1, "Steps between printed lines. metrics.jsonl has every step.", ge=1, free=True)
    log_completions: bool = setting(False, "Print one group's replies with each line.", free=True)


SECTIONS: tuple[type[Section], ...] = (
    ModelSettings,
    LoraSettings,
    DataSettings,
    RewardSettings,
    SamplingSettings,
    EpisodeSettings,
    VllmSettings,
    BatchSettings,
    LaunchSettings,
    EngineSettings,
    ObjectiveSettings,
    KlSettings,
    UpdateSettings,
    FilterSettings,
    MismatchSettings,
    OptimizerSettings,
    MemorySettings,
    ValidationSettings,
    OutputSettings,
)


class Settings(
    OutputSettings,
    ValidationSettings,
    MemorySettings,
    OptimizerSettings,
    MismatchSettings,
    FilterSettings,
    UpdateSettings,
    KlSettings,
    ObjectiveSettings,
    EngineSettings,
    LaunchSettings,
    BatchSettings,
    VllmSettings,
    EpisodeSettings,
    SamplingSettings,
    RewardSettings,
    DataSettings,
    LoraSettings,
    ModelSettings,
):
    """The settings of a run, flat, under VLM-R1's names. Pydantic orders fields from the last base up."""

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and {int, float} & {annotation, *typing.get_args(annotation)}:
            raise ValueError("expected a number")
        return value

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def frozen_parts(self) -> set[str]:
        frozen = {
            "tower": self.freeze_vision_tower or self.freeze_vision_modules,
            "projector": self.freeze_projector or self.freeze_vision_modules,
            "language": self.freeze_language_model,
        }
        return {part for part, is_frozen in frozen.items() if is_frozen}

    @property
    def kl_in_reward(self) -> bool:
        return self.beta > 0 and not self.use_kl_loss

    @property
    def updates_per_pass(self) -> int:
        if self.prompts_per_update and self.prompts_per_step:
            return max(1, self.prompts_per_step // self.prompts_per_update)
        return self.optimizer_steps or 1

    def changed(self, name: str) -> bool:
        """Whether a setting differs from its default."""
        return getattr(self, name) != Settings.model_fields[name].default


def may_change_on_resume(name: str) -> bool:
    extra = Settings.model_fields[name].json_schema_extra
    return isinstance(extra, dict) and bool(extra["free"])
