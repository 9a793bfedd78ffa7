"""Every setting, declared once. Flags, YAML keys, `--help` and the reference page are generated from these."""

import typing
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationInfo, field_validator

from vlm_grpo.config.algorithm_settings import (
    FilterSettings,
    KlSettings,
    MismatchSettings,
    ObjectiveSettings,
    UpdateSettings,
)
from vlm_grpo.config.distributed_settings import EngineSettings, LaunchSettings
from vlm_grpo.config.episode_settings import (
    EpisodeSettings,
)
from vlm_grpo.config.fields import (
    CPU_SAMPLING_BATCH_SIZE,
    ColonList,
    FileOptions,
    JsonObject,
    Numbers,
    Section,
    Strategy,
    Words,
    boolean_word,
    parse_json,
    setting,
)
from vlm_grpo.config.vllm_settings import VllmSettings
from vlm_grpo.config.warm_start_settings import NO_REWARD, WarmStartSettings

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

    model_name_or_path: str | None = setting(
        None,
        "The model to train: a Hugging Face Hub name or a local folder. Required. On resume, the path may "
        "change, but the weights must be the same.",
        may_change=True,
    )
    processor_name_or_path: str | None = setting(
        None,
        "Hub name or folder to load the processor (tokenizer and image processor) from. Default: the model's own "
        "processor.",
    )
    chat_template: str | None = setting(
        None, "A Jinja file to use instead of the model's own chat template.", may_change=True
    )
    base_model: str | None = setting(
        None,
        "If model_name_or_path is a LoRA adapter, the base model to merge the adapter into. Default: the base "
        "model that the adapter's config names.",
        may_change=True,
    )
    model_revision: str | None = setting(None, "The Hub branch, tag or commit of the model.", may_change=True)
    trust_remote_code: bool = setting(
        False, "Allow running the Python code that comes with the model.", may_change=True
    )
    model_init_kwargs: JsonObject = setting(
        {}, "Extra keyword arguments for the model's from_pretrained, as a JSON object."
    )
    processor_kwargs: JsonObject = setting(
        {}, 'Settings for the image processor, as a JSON object such as {"do_image_splitting": false}.'
    )
    chat_template_kwargs: JsonObject = setting(
        {}, 'Variables for the chat template, as a JSON object such as {"enable_thinking": false}.'
    )
    max_pixels: int | None = setting(
        None, "Maximum area of an image after resizing, in pixels. Default: the model's own value.", ge=1
    )
    min_pixels: int | None = setting(
        None, "Minimum area of an image after resizing, in pixels. Default: the model's own value.", ge=1
    )
    max_anyres_num: int | None = setting(
        None, "Maximum number of tiles that InternVL splits an image into. Default: the model's own value.", ge=1
    )
    attn_implementation: Literal["sdpa", "eager", "flash_attention_2"] | None = setting(
        None,
        "The attention kernel of the vision tower. The language model uses this kernel only if prompts are not "
        "shared (see share_prompt). Default: the model's own kernel.",
        may_change=True,
    )
    bf16: bool | None = setting(
        None,
        "Compute in bfloat16, with fp32 master weights. Default: on for an accelerator that supports bfloat16, "
        "and off on the CPU.",
    )
    use_cpu: bool = setting(False, "Run on the CPU, even if the machine has an accelerator.", may_change=True)
    freeze_vision_modules: bool = setting(False, "Freeze both the vision tower and the projector.")
    freeze_vision_tower: bool = setting(
        False, "Freeze the vision tower. This setting does not freeze the projector."
    )
    freeze_projector: bool = setting(
        False, "Freeze the projector, which connects the vision tower to the language model."
    )
    freeze_language_model: bool = setting(False, "Freeze the language model.")
    model_adapter: str | None = setting(
        None,
        "Your own subclass of ModelFamily, which adds support for a model family: FILE.py or FILE.py:Class. This "
        "is not a LoRA adapter.",
        may_change=True,
    )


class LoraSettings(Section):
    """LoRA"""

    use_peft: bool = setting(
        False,
        "Train a LoRA adapter instead of the model's weights. The reference model is then the model without the "
        "adapter.",
    )
    lora_r: int = setting(16, "The rank of the LoRA adapter.", ge=1)
    lora_alpha: int = setting(32, "The LoRA adapter's output is scaled by lora_alpha / lora_r.", ge=1)
    lora_target_modules: Words = setting(
        [],
        "The linear layers that get LoRA, named by the end of their names, such as q_proj. all-linear includes "
        "the vision modules. Default: the linear layers of the language model.",
    )
    lora_exclude_modules: str | None = setting(
        None, "A regular expression for layers that get no LoRA. It must match the complete layer name."
    )
    use_rslora: bool = setting(
        False, "Scale the LoRA adapter's output by lora_alpha / sqrt(lora_r) instead of lora_alpha / lora_r."
    )
    load_in_4bit: bool = setting(
        False, "QLoRA: keep the frozen language model in 4 bits. Needs use_peft and the package bitsandbytes."
    )


class DataSettings(Section):
    """Data"""

    data_file_paths: ColonList = setting(
        [],
        "The training data: files, folders, meta files or Hub data sets (NAME@SPLIT), separated by colons. "
        "Required.",
        may_change=True,
    )
    image_folders: ColonList = setting(
        [],
        "One image folder for each entry of data_file_paths, separated by colons. Default: the folder of each "
        "data file.",
        may_change=True,
    )
    val_file_paths: ColonList = setting(
        [], "The held-out data for validation, in the same form as data_file_paths.", may_change=True
    )
    val_image_folders: ColonList = setting(
        [], "One image folder for each entry of val_file_paths, separated by colons.", may_change=True
    )
    data_options: Annotated[dict[str, FileOptions], BeforeValidator(parse_json)] = setting(
        {},
        "A sample_ratio or a system_message for entries of data_file_paths and val_file_paths, as in a meta file. "
        'A JSON object such as {"a.jsonl": {"sample_ratio": 2}}.',
    )
    val_split_ratio: float = setting(
        0.0,
        "The share of the training rows to hold out for validation. Use it instead of val_file_paths.",
        ge=0,
        lt=1,
    )
    task_type: str | None = setting(
        None,
        "Selects one of VLM-R1's question templates: rec, ic or odLength.",
    )
    question_template: str | None = setting(
        None,
        "A prompt template, in which {Question} stands for the row's question. It replaces the template of "
        "task_type.",
    )
    format_prompt: str | None = setting(
        None,
        "A prompt template in EasyR1's form: a Jinja file in which `content` is the row's question, or one of "
        "the built-in templates math, r1v, dapo and android_gui.",
        may_change=True,
    )
    prompt_key: str | None = setting(
        None, "The field of a row that holds the question. Default: `prompt`, or else `problem`."
    )
    answer_key: str | None = setting(
        None,
        "The field of a row that holds the answer. Default: the ground truth in `reward_model`, or else `answer` "
        "or `solution`.",
    )
    image_key: str | None = setting(
        None, "The field of a row that holds the images. Default: `images`, or else `image`."
    )
    video_key: str | None = setting(
        None, "The field of a row that holds the videos. Default: `videos`, or else `video`."
    )
    video_fps: float = setting(2.0, "The number of frames to take from each second of video.", gt=0)
    video_max_frames: int = setting(256, "Maximum number of frames to take from one video.", ge=2)
    box_frame: Literal["pixels", "norm1000", "unit"] | None = setting(
        None,
        "The coordinate frame of the boxes in the labels. Default: pixels, and a finding is reported if the "
        "boxes seem to use another frame.",
    )
    max_prompt_length: int | None = setting(
        None,
        "Maximum number of tokens in a prompt, including image tokens. A longer prompt is never truncated: its "
        "row is refused or skipped. Default: the model's context length minus max_completion_length.",
        ge=1,
    )
    skip_bad_rows: bool = setting(
        False,
        "Skip rows that are broken or whose prompt is too long, and report how many were skipped.",
        may_change=True,
    )
    skip_overlong_prompts: bool = setting(
        False, "Skip rows whose prompt is too long. This setting does not skip broken rows."
    )
    shuffle: bool = setting(True, "Shuffle the training rows again for each epoch.")
    data_seed: int | None = setting(
        None,
        "The seed for the order of the rows and for val_split_ratio. Default: the value of seed.",
        ge=0,
        lt=2**32,
    )


class RewardSettings(Section):
    """Rewards"""

    reward_funcs: Words = setting(
        ["accuracy", "format"],
        "The rewards: names of built-in rewards, or FILE.py:function. A reply's reward is the weighted sum of "
        "their scores.",
        min_length=1,
    )
    reward_weights: Numbers = setting([], "One weight for each entry of reward_funcs. Default: 1 for each.")
    task_reward: Words = setting(
        [],
        "The reward that decides whether a reply counts as correct in the accuracy metric: REWARD or "
        "REWARD/PART. Default: inferred from the names of the rewards.",
        may_change=True,
    )
    reward_method: ColonList = setting(
        [],
        "The grading method of the accuracy reward for each entry of data_file_paths, separated by colons. "
        "Default: the method named `default`.",
    )
    reward_by_source: Annotated[dict[str, str], BeforeValidator(parse_json)] = setting(
        {},
        'A JSON map from a row\'s data_source to the grading method of the accuracy reward, such as {"my/sums": '
        '"gsm8k"}.',
    )
    reward_function_kwargs: JsonObject = setting(
        {}, 'Keyword arguments for the rewards, as a JSON object such as {"format_weight": 0.2}.'
    )
    reward_type: Literal["batch", "sequential"] | None = setting(
        None,
        "Whether the function in an EasyR1 reward file takes a list of replies (batch) or one reply "
        "(sequential). Default: inferred from the file.",
        may_change=True,
    )
    labels_as_text: bool | None = setting(
        None,
        "Convert each label to text before passing it to an EasyR1 reward file. Default: convert only if the "
        "file works only with text.",
        may_change=True,
    )
    is_reward_customized_from_vlm_module: bool = setting(
        False,
        "Use VLM-R1's rewards for task_type rec: the accuracy reward is the IoU of one box, and the format "
        "reward requires a box.",
    )
    reply_box_frame: Literal["pixels", "resized", "norm1000", "unit"] | None = setting(
        None, "The coordinate frame of the boxes in the model's replies. Default: the frame of the model family."
    )
    judge_model: str = setting(
        "qwen2.5:7b", "The judge model of the grading method llm. Requests go to the server at OPENAI_API_BASE."
    )
    judge_timeout: float = setting(
        30.0, "Time limit in seconds for one request to the judge.", gt=0, may_change=True
    )
    judge_retries: int = setting(
        3, "The number of times that a failed request to the judge is retried.", ge=0, le=10, may_change=True
    )
    skip_special_tokens: bool = setting(
        True, "Remove special tokens from a reply's text before the rewards score it."
    )
    reward_timeout: float = setting(
        5.0, "Time limit in seconds for a built-in reward to score one reply.", gt=0, may_change=True
    )
    reward_plugin_timeout: float = setting(
        600.0,
        "Time limit in seconds for a reward file to load, and for it to score each batch.",
        gt=0,
        may_change=True,
    )
    reward_workers: int | None = setting(
        None,
        "Maximum number of processes per rank that run the built-in rewards. Default: the rank's share of the "
        "CPU cores.",
        ge=1,
        may_change=True,
    )
    reward_plugin_workers: int = setting(
        1,
        "The number of processes per rank that run reward files. Each process loads the files and scores some of "
        "the groups.",
        ge=1,
        may_change=True,
    )


class SamplingSettings(Section):
    """Sampling"""

    num_generations: int = setting(8, "The number of replies sampled per prompt, which is the group size.", ge=1)
    max_completion_length: int = setting(
        256, "Maximum number of tokens in a reply. In an episode, this limit applies to each turn.", ge=1
    )
    min_completion_length: int = setting(
        0, "Minimum number of tokens in a reply. End tokens are masked until the reply has this length.", ge=0
    )
    temperature: float = setting(
        1.0, "The sampling temperature. The learner applies the same temperature when it computes log-probs.", gt=0
    )
    top_p: float = setting(
        1.0,
        "Sample only from the most likely tokens whose probabilities add up to this value. 1 turns this filter "
        "off.",
        gt=0,
        le=1,
    )
    top_k: int | None = setting(
        None, "Sample only from this number of most likely tokens. 0 and -1 turn this filter off.", ge=-1
    )
    min_p: float | None = setting(
        None,
        "Sample only tokens whose probability is at least this share of the most likely token's probability.",
        ge=0,
        le=1,
    )
    repetition_penalty: float = setting(
        1.0, "A value above 1 makes tokens that have already appeared less likely to be sampled.", gt=0
    )


class BatchSettings(Section):
    """Batch"""

    prompts_per_step: int | None = setting(
        None,
        "The number of prompts per step, summed over all ranks. Default: per_device_train_batch_size x ranks x "
        "gradient_accumulation_steps / num_generations.",
        ge=1,
    )
    per_device_train_batch_size: int | None = setting(
        None,
        "The number of replies in one forward pass on one rank. If you set prompts_per_step, this setting only "
        "limits memory use and does not change the update. Without prompts_per_step, the default is 8 replies. "
        "With prompts_per_step, the default is num_generations replies. With both prompts_per_step and "
        "pack_max_length, there is no default limit on the replies, and only pack_max_length limits a pass.",
        ge=1,
        may_change=True,
    )
    gradient_accumulation_steps: int = setting(
        1,
        "The number of micro-batches per rank in each step. Has no effect if prompts_per_step is set.",
        ge=1,
        may_change=True,
    )


class OptimizerSettings(Section):
    """Optimizer (AdamW)"""

    optim: Annotated[Literal["adamw", "adamw_bf16"], BeforeValidator(_optimizer_name)] = setting(
        "adamw",
        "The optimizer. adamw_bf16 needs a third less memory, because it keeps no fp32 master weights and "
        "instead carries each update's rounding error over to the next update.",
    )
    learning_rate: float = setting(1e-6, "The peak learning rate.", ge=0, may_change=True)
    lr_scheduler_type: Schedule = setting(
        "linear", "The learning rate schedule after the warm-up, named as in transformers."
    )
    lr_scheduler_kwargs: JsonObject = setting(
        {}, 'Keyword arguments for the learning rate schedule, as a JSON object such as {"min_lr_rate": 0.1}.'
    )
    warmup_steps: int = setting(
        0, "The number of steps over which the learning rate rises linearly to its peak.", ge=0
    )
    warmup_ratio: float = setting(
        0.0,
        "The length of the learning rate warm-up, as a share of all steps. Used only if warmup_steps is 0.",
        ge=0,
        le=1,
    )
    weight_decay: float = setting(
        0.0,
        "AdamW's weight decay. It applies only to weight matrices, unless decay_biases_and_norms is set.",
        ge=0,
    )
    decay_biases_and_norms: bool = setting(
        False, "Also apply weight_decay to biases and normalisation weights, as EasyR1 does."
    )
    adam_beta1: float = setting(0.9, "AdamW's decay rate for the first moment.", ge=0, lt=1)
    adam_beta2: float = setting(0.999, "AdamW's decay rate for the second moment.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "The constant that AdamW adds to the denominator of its update.", gt=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)
    max_sampler_gap: float | None = setting(
        None,
        "Stop before the first update if sampler_gap, the mean absolute difference between the sampler's and the "
        "learner's log-probs, is above this value. 0 turns the check off. Default: 0.01 in fp32 and 0.2 in half "
        "precision. If temperature is below 1, the default is divided by temperature. If vLLM samples with top_p, "
        "-log(top_p) is added to the default. If vLLM samples with top_k, min_p or repetition_penalty, the check "
        "is off by default.",
        ge=0,
        may_change=True,
    )
    max_nonfinite_steps: int = setting(
        3,
        "Stop after this many consecutive updates were skipped because their gradient was not finite.",
        ge=1,
        may_change=True,
    )
    num_train_epochs: float = setting(
        3.0,
        "The number of passes over the training rows. Has no effect if max_steps is positive.",
        gt=0,
        may_change=True,
    )
    max_steps: int = setting(
        -1,
        "The number of steps to train. With -1, num_train_epochs sets the length of the run.",
        ge=-1,
        may_change=True,
    )
    seed: int = setting(42, "The seed for sampling and for initialising new weights.", ge=0, lt=2**32)


class MemorySettings(Section):
    """Speed and memory (these settings change the update only by rounding)"""

    share_prompt: bool = setting(
        True,
        "Compute each prompt and its images once per group instead of once per reply. If false, transformers' "
        "ordinary forward pass is used.",
        may_change=True,
    )
    gradient_checkpointing: bool = setting(
        False,
        "Recompute activations in the backward pass, which saves memory and takes more time.",
        may_change=True,
    )
    pack_max_length: int | None = setting(
        None, "Maximum number of tokens in one forward pass of the learner.", ge=2, may_change=True
    )
    vision_cache_mb: int = setting(
        2048,
        "Host memory in MB for caching image features while the vision modules are frozen.",
        ge=0,
        may_change=True,
    )
    sampling_batch_size: int | None = setting(
        None,
        "The most replies that the built-in sampler decodes together. When replies end, waiting groups take their "
        f"place. Default: as many as fit in a GPU's free memory, and {CPU_SAMPLING_BATCH_SIZE} on the CPU.",
        ge=1,
        may_change=True,
    )
    host_sampling_noise: bool | None = setting(
        None,
        "Draw the built-in sampler's random numbers on the host, as releases without this setting did. "
        "The replies have the same distribution, and large batches are slower. Default: on only if you resume "
        "a run of such a release, so that the run continues with the same replies.",
        may_change=True,
    )
    replay_decoding: bool = setting(
        True,
        "The built-in sampler records one decode step and replays it for later tokens. On CUDA, the recording is "
        "a CUDA graph.",
        may_change=True,
    )
    logprob_chunk_size: int = setting(
        512,
        "The number of tokens whose logits are in memory at the same time. A lower value uses less memory.",
        ge=1,
        may_change=True,
    )


class ValidationSettings(Section):
    """Validation on the held-out rows"""

    eval_strategy: Strategy = setting(
        "steps",
        "When to validate during training. Validation after the last step always runs, and eval_on_start "
        "controls validation before the first step.",
        may_change=True,
    )
    eval_steps: int | None = setting(
        None,
        "The number of steps between validations, if eval_strategy is steps. Default: validate only at the start "
        "and the end.",
        ge=1,
        may_change=True,
    )
    eval_on_start: bool = setting(True, "Validate before the first step.", may_change=True)
    val_only: bool = setting(
        False,
        "Validate and exit, without training. If there is a checkpoint to resume from, that checkpoint is "
        "validated instead of the starting model.",
        may_change=True,
    )
    val_num_generations: int = setting(
        1,
        "The number of replies sampled per held-out row. If it is above 1, pass@k is reported.",
        ge=1,
        may_change=True,
    )
    val_temperature: float = setting(
        0.0, "The sampling temperature for validation. 0 means greedy decoding.", ge=0, may_change=True
    )
    val_top_p: float = setting(
        1.0,
        "For validation, sample only from the most likely tokens whose probabilities add up to this value.",
        gt=0,
        le=1,
        may_change=True,
    )
    val_top_k: int = setting(
        -1,
        "For validation, sample only from this number of most likely tokens. 0 and -1 turn this filter off.",
        ge=-1,
        may_change=True,
    )
    val_max_rows: int | None = setting(
        None,
        "Validate on at most this many held-out rows, taken at even intervals. Default: all held-out rows.",
        ge=1,
        may_change=True,
    )
    val_generations_to_log: int = setting(
        0, "The number of replies to print at each validation.", ge=0, may_change=True
    )
    keep_best_checkpoint: bool = setting(
        False,
        "Save a checkpoint whenever the held-out reward is the best so far, and never prune the best checkpoint.",
        may_change=True,
    )


class OutputSettings(Section):
    """Output"""

    output_dir: str | None = setting(
        None,
        "The run folder, which holds the checkpoints, the metrics and the final model. Required.",
        may_change=True,
        min_length=1,
    )
    run_name: str | None = setting(
        None, "The name of the run in the console and in the trackers.", may_change=True
    )
    resume_from_checkpoint: Annotated[bool | str | None, BeforeValidator(boolean_word)] = setting(
        None,
        "Whether to resume (true or false), or the checkpoint folder to resume from. Default: resume if "
        "output_dir holds an unfinished run.",
        may_change=True,
    )
    resume_with_changes: bool = setting(
        False,
        "Resume with the saved optimizer state, even after a change that would normally be refused. This "
        "covers changed rows and most changed settings.",
        may_change=True,
    )
    overwrite_output_dir: bool = setting(False, "Delete the run in output_dir and start again.", may_change=True)
    save_strategy: Strategy = setting(
        "steps", "When to write checkpoints. `no` also turns off save_minutes.", may_change=True
    )
    save_steps: int = setting(
        500,
        "The number of steps between checkpoints, if save_strategy is steps. The last step is also saved.",
        ge=1,
        may_change=True,
    )
    save_minutes: float = setting(
        30.0,
        "Write an extra checkpoint when this many minutes have passed without a checkpoint. The next checkpoint "
        "replaces the extra one. 0 turns this off.",
        ge=0,
        may_change=True,
    )
    save_total_limit: int | None = setting(
        None, "Keep only this many of the newest checkpoints. Default: keep all.", ge=1, may_change=True
    )
    save_only_model: bool = setting(
        False, "Leave the optimizer state out of checkpoints. The run then cannot be resumed.", may_change=True
    )
    save_rollouts_steps: int = setting(
        1, "Save every Nth rollout in the run's rollouts/ folder. 0 turns this off.", ge=0, may_change=True
    )
    save_rollouts_gb: float = setting(
        20.0,
        "Size limit in GB for the run's rollouts/ folder. To stay within the limit, the run saves the rollouts "
        "of fewer steps. 0 means no limit.",
        ge=0,
        may_change=True,
    )
    hf_interval: int = setting(
        -1,
        "The number of steps between exports of the model in Hugging Face format, to the folder hf-step-N. -1 "
        "turns these exports off.",
        ge=-1,
        may_change=True,
    )
    hf_max_keep: int | None = setting(
        None, "Keep only this many of the newest hf-step-N exports. Default: keep all.", ge=1, may_change=True
    )
    debug_rollout: bool = setting(False, "Sample, score and save rollouts, without training.")
    debug_train: bool = setting(False, "Train on the rollouts saved in debug_rollout_dir, without sampling.")
    debug_rollout_dir: str | None = setting(
        None,
        "The folder that debug_rollout writes rollouts to, and that debug_train reads them from. Default for "
        "debug_rollout: rollouts/ in the run folder.",
        may_change=True,
    )
    report_to: Trackers = setting(
        [], "The trackers to send metrics to, in addition to the console and metrics.jsonl.", may_change=True
    )
    project_name: str = setting("vlm-grpo", "The project name in the trackers of report_to.", may_change=True)
    logging_steps: int = setting(
        1,
        "The number of steps between progress lines on the console. metrics.jsonl always has every step.",
        ge=1,
        may_change=True,
    )
    log_completions: bool = setting(
        False, "Print the replies of one group after each progress line.", may_change=True
    )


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
    WarmStartSettings,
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
    WarmStartSettings,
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
    """All settings of a run in one flat class, with VLM-R1's names.

    Pydantic orders fields from the last base class to the first, so the sections are listed in reverse.
    """

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_for_number(cls, value: Any, info: ValidationInfo) -> Any:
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

    @property
    def has_unbounded_filters(self) -> bool:
        """vLLM reports log-probs after its filters. Only top_p changes them by a bounded amount."""
        return (self.top_k or 0) > 0 or bool(self.min_p) or self.repetition_penalty != 1

    @property
    def rewards_apply_to_episodes(self) -> bool:
        return self.add_reward_funcs or self.changed("reward_funcs")

    @property
    def needs_labels(self) -> bool:
        return self.reward_funcs != [NO_REWARD] or self.reply_template is not None

    @property
    def learns_from_rewards(self) -> bool:
        """False for a cold start, and for distillation in which no reward has a weight."""
        is_weighted = self.reward_funcs != [NO_REWARD] and (not self.reward_weights or any(self.reward_weights))
        return not self.supervised and (not self.teacher_model or is_weighted or bool(self.env_of_all_rows))

    def with_values(self, **values: Any) -> Self:
        """Return a copy with these values, which are validated in the same way as user input."""
        copy = self.model_copy()
        for name, value in values.items():
            self.__pydantic_validator__.validate_assignment(copy, name, value)
        return copy

    def changed(self, name: str) -> bool:
        """Whether a setting differs from its default."""
        return getattr(self, name) != Settings.model_fields[name].default


def may_change_on_resume(name: str) -> bool:
    extra = Settings.model_fields[name].json_schema_extra
    return isinstance(extra, dict) and bool(extra["may_change_on_resume"])
