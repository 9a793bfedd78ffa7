"""XTuner's Python configs, read without XTuner."""

import json
import sys
from collections import Counter
from contextlib import closing

import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.dataset import open_training_rows

from tests.support.rows import picture, read_jsonl, write_jsonl
from tests.support.running import command, settings_of, succeed

CONFIG = """\
import copy, os
from xtuner.v1.anywhere import (
    AdamWConfig, AgentLoopManagerConfig, ComposedJudgerConfig, DataloaderConfig, DatasetConfig, GEO3KJudgerConfig,
    GRPOLossConfig, GSM8KJudgerConfig, RLColocateTrainerConfig, RLQwen3VLTokenizeFnConfig, SampleParams,
    SamplerConfig, SingleTurnAgentLoopConfig, TaskSpecConfig, WorkerConfig, get_model_config_from_hf,
)
import xtuner.v1 as v1

print("The file may print.")
path = os.environ["MODEL_PATH"]
sampling = SampleParams(max_tokens=6, temperature=0.8)
greedy = copy.deepcopy(sampling)
greedy.top_k = 1
judger = ComposedJudgerConfig(branches={"sums": GSM8KJudgerConfig(), "shapes": GEO3KJudgerConfig()})

def task(params, repeats, *sets):
    listed = [
        {"dataset": DatasetConfig(anno_path=name, media_root="media", sample_ratio=ratio),
         "tokenize_fn": RLQwen3VLTokenizeFnConfig(max_length=500, system_message=system)}
        for name, ratio, system in sets
    ]
    sampler = SamplerConfig(dataloader_cfg=DataloaderConfig(dataset_config_list=listed), prompt_repeat_k=repeats)
    loop = SingleTurnAgentLoopConfig(sample_params=params)
    return TaskSpecConfig(agent_loop_config=loop, judger_config=judger, sampler_config=sampler)

training = task(sampling, 4, ("a.jsonl", 2, "Be brief."), ("b.jsonl", 1, None))
model = get_model_config_from_hf(path)
if hasattr(model, "z_loss_cfg"):
    model.z_loss_cfg = None
optimizer = AdamWConfig(lr=1e-3)
loss = GRPOLossConfig(policy_loss_cfg=dict(cliprange_low=0.2, cliprange_high=0.28, loss_type="vanilla"))
trainer = RLColocateTrainerConfig(
    train_worker_cfg=WorkerConfig(model_cfg=model, optim_cfg=optimizer, loss_cfg=loss, optimizer_steps=2),
    agent_loop_manager_cfg=AgentLoopManagerConfig(tasks=training),
    eval_agent_loop_manager_cfg=AgentLoopManagerConfig(tasks=[task(greedy, 1, ("c.jsonl", 1, None))]),
    load_from=path, train_batch_size=2, total_epochs=1, work_dir="work", exp_tracker="jsonl",
)
"""
LAST_LINE = CONFIG.count("\n") + 1


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODEL_PATH", "model")
    (tmp_path / "media").mkdir()
    for seed, (name, source) in enumerate({"a": "sums", "b": "shapes", "c": "sums"}.items()):
        parts = [{"type": "image_url", "image_url": {"url": picture(tmp_path / f"media/{name}.png", seed).name}}]
        rows = [
            {"prompt": [{"role": "user", "content": [*parts, {"type": "text", "text": f"{name}{n}?"}]}]}
            | {"data_source": source, "reward_model": {"ground_truth": str(n)}}
            for n in range(2)
        ]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)

    def write(addition=""):
        (tmp_path / "job.py").write_text(CONFIG + addition)
        return "job.py"

    return write


def test_a_config_trains_and_its_saved_settings_need_no_python(job, run, monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL_PATH", str(run["model_name_or_path"]))
    succeed("train", config=job(), use_cpu=True)
    assert [step["updates"] for step in read_jsonl(tmp_path / "work/metrics.jsonl")] == [2] * 3
    assert [one["step"] for one in read_jsonl(tmp_path / "work/validation.jsonl")] == [1, 2, 3]
    saved = settings_of(config="work/config.yaml")
    assert (saved.data_options, saved.reward_by_source) == (
        settings_of(config="job.py").data_options,
        {"sums": "gsm8k", "shapes": "geo3k"},
    )
    assert succeed("eval", config="job.py", use_cpu=True).json["rows"] == succeed("eval", "work").json["rows"] == 2


def test_xtuners_defaults_apply_and_no_module_is_left_behind(job):
    settings = settings_of(config=job())
    assert (settings.adam_beta2, settings.weight_decay, settings.clip_ratio_dual) == (0.95, 0.01, 3)
    assert (settings.beta, settings.lr_scheduler_type, settings.loss_avg_mode) == (0, "constant", "token")
    assert (settings.temperature, settings.top_k, settings.val_temperature) == (0.8, None, 0)
    assert not [name for name in sys.modules if name.startswith("xtuner")]


def test_each_data_set_keeps_its_ratio_and_system_message(job):
    with closing(open_training_rows(DataConfig.of(settings_of(config=job())))) as rows:
        seen = Counter((one.question[0], one.messages[0].text == "Be brief.") for one in rows.resampled(0))
    assert seen == {("a", True): 4, ("b", False): 2}


def test_options_for_a_file_that_is_not_used_are_reported():
    result = succeed("config", data_file_paths="a.jsonl", data_options={"b.jsonl": {"sample_ratio": 2}})
    assert result.codes("warning") == ["setting-no-effect"]
    assert command("config", data_options={"a.jsonl": {"ratio": 2}}).error["code"] == "bad-value"


@pytest.mark.parametrize(
    ("line", "code", "named"),
    [
        ("optimizer.weight_decai = 0.1", "setting-unknown", "weight_decai"),
        ("optimizer.lr = -1", "bad-value", "AdamWConfig.lr"),
        ("optimizer.lr = loss.learning_rate", "bad-value", "does not set"),
        ("model.text_config.freeze_routers = True", "setting-unsupported", "freeze_routers"),
        ("model.text_config.balancing_loss_cfg.alpha = 1", "setting-unsupported", "balancing_loss_cfg"),
        ("trainer.train_worker_cfg.optim_cfg = v1.MuonConfig()", "setting-unsupported", "MuonConfig"),
        ("training.judger_config = type('Mine', (v1.JudgerConfig,), {})()", "setting-unsupported", "Mine"),
        ("training.produce_strategy_config = v1.Sync(is_valid_sample_fn=any)", "setting-unsupported", "'any'"),
        ("trainer.agent_loop_manager_cfg.tasks = [training] * 2", "setting-unsupported", "one task"),
        ("steps = 1 if sampling.stream else 2", "bad-config", "default value of XTuner"),
        ("os.environ['NO_SUCH_VARIABLE']", "bad-config", "Set the environment variable NO_SUCH_VARIABLE"),
        ("def broken(:", "bad-config", "SyntaxError"),
    ],
)
def test_a_fault_is_reported_with_its_line(job, line, code, named):
    error = command("config", config=job(line)).error
    assert (error["code"], error["file"], error["line"]) == (code, "job.py", LAST_LINE)
    assert named in error["message"] + error["fix"]


@pytest.mark.parametrize(
    "line", ["model.text_config.ep_size = 4", "trainer.train_worker_cfg.fsdp_cfg = v1.FSDPConfig(ep_size=4)"]
)
def test_sp_size_and_ep_size_select_the_parallelism(job, line):
    settings = settings_of(config=job(f"{line}; trainer.train_worker_cfg.sp_size = 2"))
    assert (settings.sequence_parallel_size, settings.expert_parallel_size) == (2, 4)


@pytest.mark.parametrize(
    ("fields", "lag"),
    [
        ("max_staleness=3, enable_partial_rollout=True", 3),
        ("over_sample_threshold=0.2", 1),
        ("max_staleness=0", 0),
    ],
)
def test_asynchronous_rollouts_set_max_staleness_if_there_are_servers(job, fields, lag):
    config = job(f"training.produce_strategy_config = v1.AsyncProduceStrategyConfig({fields})")
    assert settings_of(config=config, vllm_server_urls="http://127.0.0.1:8000").max_staleness == lag
    colocated = succeed("config", config=config)
    assert colocated.json["settings"]["max_staleness"] == 0
    assert ("it needs vLLM servers" in colocated.stderr) == bool(lag)


def test_flags_replace_the_callbacks(job):
    own = "training.produce_strategy_config = v1.Sync(is_valid_sample_fn=any); training.judger_config = v1.Mine()"
    settings = settings_of(config=job(own), online_filtering=True, reward_funcs="math")
    assert (settings.online_filtering, settings.reward_funcs, settings.reward_by_source) == (True, ["math"], {})


def test_one_data_set_cannot_change_the_images_of_the_others(job):
    line = "training.sampler_config.dataloader_cfg.dataset_config_list[0]['tokenize_fn'].max_pixels = 1000"
    assert "another data set has 1000" in command("config", config=job(line)).error["message"]


def test_an_api_key_is_not_printed(job):
    result = succeed("config", config=job("trainer.rollout_config = v1.RolloutConfig(api_key='s3cret')"))
    assert "RolloutConfig.api_key" in result.stderr and "s3cret" not in result.stderr + json.dumps(result.json)


def test_another_python_file_is_refused(tmp_path):
    (tmp_path / "other.py").write_text("trainer = 3")
    assert command("config", config=tmp_path / "other.py").error["code"] == "bad-config"


def test_the_published_mixed_data_config_gives_our_recipe(job, run, shared, monkeypatch, tmp_path):
    meta = {"a": {"annotation": ["a.jsonl", "b.jsonl"], "media_root": "media", "sample_ratio": 2}}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    for name, value in {
        "WORK_DIR": "w",
        "MODEL_PATH": run["model_name_or_path"],
        "DATA_PATH": "meta.json",
    }.items():
        monkeypatch.setenv(name, str(value))
    config = shared / "commands/xtuner_mixdata.py"
    settings, recipe = settings_of(config=config), settings_of(recipe="qwen3.5-35b-mixed")
    names = {name for name in type(recipe).model_fields if recipe.changed(name)}
    for name in names - {"model_name_or_path", "freeze_vision_modules"}:
        assert getattr(settings, name) == getattr(recipe, name), name
    assert settings.frozen_parts == recipe.frozen_parts
    small = {"prompts_per_step": 2, "optimizer_steps": 2, "max_completion_length": 4, "max_steps": 1}
    succeed(
        "train", config=config, nproc_per_node=1, routing_replay=False, report_to="none", use_cpu=True, **small
    )
    assert "rewards/xtuner_dapo" in read_jsonl(tmp_path / "w/metrics.jsonl")[0]
