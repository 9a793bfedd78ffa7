"""The tasks of an XTuner config: their data sets, sampling settings and judgers."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt

from vlm_grpo.config.fields import boolean_word
from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.dialects.xtuner_reader import ConfigObject
from vlm_grpo.resolver.layers import Place

_JUDGERS = {"DapoMathJudgerConfig": "xtuner_dapo", "GEO3KJudgerConfig": "geo3k", "GSM8KJudgerConfig": "gsm8k"}
_OWN_REWARD = "Write the judger as a reward function, and add --reward_funcs FILE.py:function."
# The fields of a tokenize_fn, and our settings for them. Ours apply to all data sets.
_ENCODING = {
    "max_length": "max_prompt_length",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
    "fps": "video_fps",
    "video_max_frames": "video_max_frames",
    "enable_thinking": "chat_template_kwargs",
}
_SAMPLES_AHEAD = ("over_sample_threshold", "enable_partial_rollout")


def translate_tasks(trainer: ConfigObject, flags: Mapping[str, Any]) -> list[Finding]:
    task, data = _only_task(trainer, "agent_loop_manager_cfg"), _DataSets()
    sampler, sampling = task.child("sampler_config", "SamplerConfig"), _sampling(task)
    sampler.copy("prompt_repeat_k", "num_generations", 1)
    data.add(sampler, "data_file_paths", "image_folders")
    sampling.copy("max_tokens", "max_completion_length", 2048)
    sampling.copy("min_tokens", "min_completion_length")
    for name in ("temperature", "top_p", "top_k", "repetition_penalty", "skip_special_tokens"):
        sampling.copy(name)
    strategy = task.child("produce_strategy_config")
    _staleness(strategy)
    filters = boolean_word(flags.get("online_filtering", flags.get("algorithm") == "dapo"))
    if strategy.get("is_valid_sample_fn", None) and filters is not True:
        fix = "If it drops the groups whose rewards are all equal, add --online_filtering."
        raise strategy.field_refusal("is_valid_sample_fn", "XTuner's callbacks are not called", fix)
    rewards = _rewards(task, flags)
    for setting, value in rewards.items():
        task.set(setting, value, "judger_config")
    unused = []  # each entry has a field, and the reason why it has no effect
    if "reward_funcs" in flags and "judger_config" in task.fields:
        unused.append((task.place("judger_config"), "--reward_funcs replaces the judger and its length penalty"))
    if validation := _validation(trainer, data):
        (val_task, val_sampling), reason = validation, "validation uses the value of training"
        for name, default in {"max_tokens": 2048, "min_tokens": 0, "skip_special_tokens": True}.items():
            if val_sampling.get(name, default) != sampling.get(name, default):
                unused.append((val_sampling.place(name), reason))
        if _rewards(val_task, flags) != rewards:
            unused.append((val_task.place("judger_config"), reason))
        if val_sampling.get("repetition_penalty", 1) != 1:
            unused.append((val_sampling.place("repetition_penalty"), "validation does not use it"))
        unused += [(place, "held-out rows are not resampled") for place in data.held_out_ratios]
    trainer.set("data_options", data.options, "agent_loop_manager_cfg")
    return [
        place.finding(
            Finding("warning", "setting-no-effect", f"{place.spelling} has no effect: {why}.", "None needed.")
        )
        for place, why in unused
    ]


def _only_task(trainer: ConfigObject, name: str) -> ConfigObject:
    trainer.get(name)
    manager = trainer.child(name, "AgentLoopManagerConfig", "DisaggAgentLoopManagerConfig")
    tasks = manager.get("tasks")
    if isinstance(tasks, list) and len(tasks) != 1:
        fix = "Put all data sets in one task, with their sample_ratio, and use a ComposedJudgerConfig."
        raise manager.field_refusal("tasks", "a run has one task", fix)
    return manager.wrap(tasks[0] if isinstance(tasks, list) else tasks, "tasks")


def _sampling(task: ConfigObject) -> ConfigObject:
    fix = "Use SingleTurnAgentLoopConfig. For several turns, also add --env FILE.py:Class."
    return task.child("agent_loop_config", "SingleTurnAgentLoopConfig", fix=fix).child(
        "sample_params", "SampleParams"
    )


def _validation(trainer: ConfigObject, data: "_DataSets") -> tuple[ConfigObject, ConfigObject] | None:
    """The validation task and its sampling settings, if the run validates."""
    evaluator = trainer.child("evaluator_config")
    evaluator.set("val_max_rows", evaluator.get("eval_sample_num", 0) or None, "eval_sample_num")
    trainer.copy("evaluate_step", "eval_steps", 1)
    trainer.copy("enable_initial_evaluate", "eval_on_start", False)
    is_on = trainer.get("enable_evaluate", True, bool)
    if trainer.get("eval_agent_loop_manager_cfg", None) is None or not is_on:
        return None
    task = _only_task(trainer, "eval_agent_loop_manager_cfg")
    sampler, sampling = task.child("sampler_config", "SamplerConfig"), _sampling(task)
    sampler.copy("prompt_repeat_k", "val_num_generations")
    data.add(sampler, "val_file_paths", "val_image_folders")
    is_greedy = sampling.get("top_k", 0) == 1 or not sampling.get("temperature", 1.0)
    sampling.read |= {"temperature", "top_p"}
    if not is_greedy:
        sampling.copy("temperature", "val_temperature", 1.0)
        sampling.copy("top_p", "val_top_p")
        sampling.copy("top_k", "val_top_k")
    task.child("produce_strategy_config").read |= {"max_staleness", *_SAMPLES_AHEAD}  # validation never lags
    return task, sampling


def _staleness(strategy: ConfigObject) -> None:
    """Oversampling and partial rollouts both mean that sampling runs ahead, which takes a lag of at least 1."""
    lags = {"max_staleness": strategy.get("max_staleness", 0, NonNegativeInt)}
    lags |= {name: int(strategy.get(name, 0, float) > 0) for name in _SAMPLES_AHEAD}
    name = max(lags, key=lags.__getitem__)
    strategy.set("max_staleness", lags[name] or None, name)


class _DataSets:
    def __init__(self) -> None:
        self.options: dict[str, dict[str, Any]] = {}  # the value of the setting data_options
        self.held_out_ratios: list[Place] = []
        self._seen: dict[str, dict[str, Any]] = {}
        self._encoding: dict[str, Any] = {}

    def add(self, sampler: ConfigObject, files_setting: str, folders_setting: str) -> None:
        loader = sampler.child("dataloader_cfg", "DataloaderConfig")
        files, folders = [], []
        for listed in loader.get("dataset_config_list", kind=list[Any]):
            entry = loader.wrap(listed, "dataset_config_list")
            dataset = entry.child("dataset", "DatasetConfig")
            encoding = entry.child("tokenize_fn", "RLQwen3VLTokenizeFnConfig", "RLTextTokenizeFnConfig")
            files.append(dataset.get("anno_path", kind=str))
            folders.append(dataset.get("media_root", "", str | None) or ".")
            self._add_options(files[-1], dataset, encoding)
            self._add_encoding(encoding)
            if files_setting == "val_file_paths" and dataset.get("sample_ratio", 1) != 1:
                self.held_out_ratios.append(dataset.place("sample_ratio"))
        loader.set(files_setting, files, "dataset_config_list")
        loader.set(folders_setting, folders, "dataset_config_list")

    def _add_options(self, file: str, dataset: ConfigObject, encoding: ConfigObject) -> None:
        ratio, system = dataset.get("sample_ratio", 1.0, float), encoding.get("system_message", None, str | None)
        options = ({"sample_ratio": ratio} if ratio != 1 else {}) | ({"system_message": system} if system else {})
        if self._seen.setdefault(file, options) != options:
            problem = "the file is also listed with another sample_ratio or system_message"
            raise dataset.field_refusal("anno_path", problem, "Use a copy of the file for one of the two.")
        if options:
            self.options[file] = options

    def _add_encoding(self, encoding: ConfigObject) -> None:
        for name, setting in _ENCODING.items():
            value = encoding.get(name, None)
            if self._encoding.setdefault(name, value) != value:
                problem = f"another data set has {self._encoding[name]!r}, and one value applies to all"
                raise encoding.field_refusal(name, problem, "Use the same value for every data set.")
            if value is not None:
                encoding.set(setting, {name: value} if setting == "chat_template_kwargs" else value, name)


def _rewards(task: ConfigObject, flags: Mapping[str, Any]) -> dict[str, Any]:
    task.get("judger_config", None)
    if "reward_funcs" in flags:
        return {}
    judger = task.child("judger_config", "ComposedJudgerConfig", *_JUDGERS, fix=_OWN_REWARD)
    if not judger.kind:
        raise judger.refusal("the task needs a reward", "Add --reward_funcs.")
    if judger.kind in _JUDGERS:
        return {"reward_funcs": [_JUDGERS[judger.kind]], "reward_function_kwargs": _reward_options(judger)}
    methods: dict[str, str] = {}
    options: dict[str, Any] = {}
    for source, value in judger.get("branches", kind=dict[str, Any]).items():
        branch = judger.wrap(value, "branches").require(*_JUDGERS, fix=_OWN_REWARD)
        if not branch.kind:
            raise branch.refusal("a branch must be a judger", _OWN_REWARD)
        methods[source] = _JUDGERS[branch.kind]
        for name, option in _reward_options(branch).items():
            if options.setdefault(name, option) != option:
                raise judger.field_refusal(
                    "branches", f"two branches differ in {name}", "Use the same value in both."
                )
    return {"reward_funcs": ["accuracy"], "reward_by_source": methods, "reward_function_kwargs": options}


def _reward_options(judger: ConfigObject) -> dict[str, Any]:
    if judger.get("reward_handler", None):
        raise judger.field_refusal("reward_handler", "XTuner's callbacks are not called", _OWN_REWARD)
    if judger.kind == "DapoMathJudgerConfig":
        names = {
            "max_response_len": "max_response_length",
            "overlong_buffer_len": "overlong_buffer_length",
            "overlong_penalty_factor": "overlong_penalty_factor",
        }
        options = {ours: value for name, ours in names.items() if (value := judger.get(name, None)) is not None}
        return options if judger.get("enable_overlong_buffer", False, bool) else {}
    extra = judger.child("extra_info")
    fixed = "use_boxed" if judger.kind == "GEO3KJudgerConfig" else "score"
    if extra.get(fixed, 1) != 1:
        raise extra.field_refusal(fixed, "only its default is supported", _OWN_REWARD)
    share = extra.get("format_score", None)
    return {} if share is None else {"format_weight" if fixed == "use_boxed" else "format_score": share}
