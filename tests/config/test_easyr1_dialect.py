import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.config.recipes import RECIPES
from vlm_grpo.config.schema import Settings
from vlm_grpo.resolver.dialects.easyr1_keys import DERIVED, DIRECT

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import command, succeed

FILE = """\
data:
  rollout_batch_size: 8
  max_response_length: 100
algorithm:
  kl_coef: 1.0e-2
worker:
  actor:
    global_batch_size: 4
    clip_ratio_high: 0.4
    offload:
      offload_params: true
  rollout:
    n: 5
    val_override_config: {temperature: 0.6, n: 2}
trainer:
  logger: [file, wandb]
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.yaml").write_text(FILE)
    return lambda *words: command("config", f"config={tmp_path / 'config.yaml'}", *words)


def has(result, **expected):
    assert result.status == 0, result.stderr
    assert {name: result.json["settings"][name] for name in expected} == expected


def test_defaults_then_the_file_then_overrides_then_flags(config):
    words = ["worker.actor.optim.lr=1e-5", "algorithm.use_kl_loss=True", "--seed", "7", "data.max_pixels=null"]
    words += ["data.val_files=val.jsonl"]
    result = config(*words, "trainer.logger=[console,swanlab]", 'worker.rollout.val_override_config={"n":16}')
    has(result, learning_rate=1e-5, use_kl_loss=True, seed=7, max_pixels=None, beta=0.01, report_to=["swanlab"])
    has(
        result,
        val_num_generations=16,
        val_temperature=0.6,
        loss_avg_mode="token",
        clip_ratio_dual=3,
        kl_penalty="kl",
    )
    has(result, output_dir="checkpoints/easy_r1/demo", pack_max_length=4 * 612, weight_decay=0.01)
    assert (
        result.json["batch"].items()
        >= {"prompts_per_step": 8, "num_generations": 5, "updates_per_step": 2}.items()
    )
    assert result.codes() == ["setting-no-effect"] and "offload_params" in result.stderr


def test_derived_keys_are_translated(config):
    has(config("algorithm.disable_kl=true"), beta=0)
    has(
        config("worker.actor.model.lora.rank=8"),
        use_peft=True,
        lora_r=8,
        lora_alpha=64,
        lora_target_modules=["all-linear"],
    )
    has(config("worker.actor.dynamic_batching=false"), pack_max_length=None, per_device_train_batch_size=4)
    has(
        config("worker.actor.fsdp.torch_dtype=bf16", "worker.actor.optim.strategy=adamw_bf16"),
        bf16=True,
        optim="adamw_bf16",
    )
    has(
        config("worker.actor.optim={lr_scheduler_type: cosine, min_lr_ratio: 0.1}"),
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
    )
    has(config("worker.rollout.ignore_eos=true"), min_completion_length=100)
    has(
        config("worker.reward.reward_function_kwargs.format_weight=0.3"),
        reward_function_kwargs={"format_weight": 0.3},
    )
    has(config("trainer.experiment_name=n${worker.rollout.n}-${oc.env:NOT_SET,x}"), run_name="n5-x")


def test_every_key_leads_to_a_declared_setting():
    names = {name for table in (DIRECT, DERIVED) for entry in table.values() for name in entry[0].split()}
    assert names <= Settings.model_fields.keys()


@pytest.mark.parametrize(
    ("word", "code", "said"),
    [
        ("worker.actor.optim.rl=1", "setting-unknown", "worker.actor.optim.lr"),
        ("datta.seed=1", "setting-unknown", "data.seed"),
        ("worker.actor.optim.lr=fast", "bad-value", "worker.actor.optim.lr"),
        ("trainer.save_freq=often", "bad-value", "trainer.save_freq"),
        ("worker.actor.loss_type=gpso", "bad-value", "gspo_token"),
        ("algorithm.adv_estimator=gae", "bad-value", "critic"),
        ("worker.actor.global_batch_size=3", "batch-not-divisible", "global_batch_size=2"),
        ("worker.rollout.n=1", "settings-conflict", "group"),
        ("worker.actor.fsdp.mp_param_dtype=fp16", "setting-unsupported", "bf16"),
        ("trainer.logger=[a", "bad-value", "YAML"),
    ],
)
def test_a_bad_override_is_refused_with_a_helpful_message(config, word, code, said):
    result = config(word)
    assert (result.status, result.error["code"]) == (2, code) and said in result.stderr


def test_a_mistake_in_the_file_has_its_line(config, tmp_path):
    (tmp_path / "config.yaml").write_text(FILE.replace("n: 5", "n: five"))
    assert config().error["line"] == 13


def test_ulysses_selects_sequence_parallelism_unless_a_flag_rules_it_out(config):
    assert config("worker.actor.ulysses_size=4").json["settings"]["sequence_parallel_size"] == 4
    result = config("worker.actor.ulysses_size=4", "--engine", "ddp")
    assert result.codes("warning") == ["setting-no-effect"] and "ulysses_size has no effect" in result.stderr


def test_example_paths_fall_back_only_when_absent(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [
        "data.format_prompt=./examples/format_prompt/r1v.jinja",
        "worker.reward.reward_function=./examples/reward_function/math.py:compute_score",
    ]
    result = config(*words)
    has(result, format_prompt="r1v", reward_funcs=["easyr1_math"])
    assert result.codes().count("example-replaced") == 2
    (tmp_path / "examples/format_prompt").mkdir(parents=True)
    (tmp_path / "examples/format_prompt/r1v.jinja").touch()
    has(config(*words), format_prompt="./examples/format_prompt/r1v.jinja")


def test_an_algorithm_overrides_files_but_not_the_command_line(config):
    has(config("--algorithm", "dapo"), epsilon_high=0.28, beta=0, online_filtering=True)
    has(config("--algorithm", "dapo", "worker.actor.clip_ratio_high=0.5"), epsilon_high=0.5)
    has(command("config", algorithm="gspo", epsilon=0.1), loss_type="gspo_token", epsilon=0.1, epsilon_high=4e-4)


@pytest.mark.parametrize("name", PRESETS)
def test_every_algorithm_resolves_without_findings(name):
    assert succeed("config", algorithm=name).codes() == []


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_is_listed_and_resolves_with_nothing_unused(name, tmp_path):
    result = succeed("config", recipe=name)
    assert succeed("recipes").json["recipes"][name] and result.codes("note") == []
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(result.json["settings"]))
    # A recipe's own values are never reported as unused, but those of a file are.
    saved = succeed("config", config=tmp_path / "saved.yaml")
    assert saved.json["settings"] == result.json["settings"] and saved.codes("note") == []


def test_recipes_take_overrides_in_both_dialects():
    result = command("config", "worker.rollout.n=7", recipe="geometry3k-dapo", learning_rate=3e-6)
    has(result, num_generations=7, learning_rate=3e-6, epsilon_high=0.28, prompts_per_update=128, beta=0)
    assert "rec-lora" in command("config", recipe="rec_lora").error["fix"]


def test_the_mixed_data_recipe_trains_a_tiny_model_of_its_family(tiny, mixed, tmp_path):
    (tmp_path / "meta.json").write_text(json.dumps({"mine": {"annotation": str(mixed), "sample_ratio": 1.5}}))
    values = {
        "model_name_or_path": tiny("qwen3_5_moe"),
        "data_file_paths": tmp_path / "meta.json",
        "output_dir": tmp_path / "run",
    }
    lengths = {"max_completion_length": 8, "reward_function_kwargs": {"overlong_buffer_length": 6}}
    succeed(
        "train",
        recipe="qwen3.5-35b-mixed",
        **values,
        **lengths,
        prompts_per_step=8,
        num_generations=3,
        max_steps=1,
    )
    (metrics,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert (
        metrics["updates"] == 8
        and metrics["grad_norm"] > 0
        and metrics["rollout_is/mean"] == pytest.approx(1, abs=1e-4)
    )
    assert (tmp_path / "run/hf-step-1/model.safetensors").exists()


def test_every_upstream_launch_resolves_to_upstreams_batch(shared):
    file = shared / "commands/easyr1_config.yaml"
    for words in json.loads((shared / "commands/easyr1.json").read_text()).values():
        given = dict(word.split("=", 1) for word in words)
        prompts, part = (
            int(given.get("data.rollout_batch_size", 512)),
            int(given.get("worker.actor.global_batch_size", 128)),
        )
        expected = {"prompts_per_step": prompts, "num_generations": int(given.get("worker.rollout.n", 5))}
        batch = succeed("config", f"config={file}", *words[1:]).json["batch"]
        assert batch.items() >= (expected | {"updates_per_step": prompts // part}).items()


def test_the_geometry_recipe_equals_upstreams_launch(shared):
    words = json.loads((shared / "commands/easyr1.json").read_text())["qwen2_5_vl_7b_geo3k_dapo"]
    theirs = succeed("config", f"config={shared / 'commands/easyr1_config.yaml'}", *words[1:]).json["settings"]
    ours = succeed("config", recipe="geometry3k-dapo").json["settings"]
    keys = {"prompt_key", "answer_key", "image_key", "video_key", "image_folders", "val_image_folders"}
    logging = {
        "output_dir",
        "run_name",
        "project_name",
        "report_to",
        "resume_from_checkpoint",
        "val_generations_to_log",
    }
    same_effect = {"algorithm", "kl_penalty", "fsdp_reference_offload", "top_k", "data_seed", "nproc_per_node"}
    same_effect |= {"vllm_dtype", "vllm_max_num_batched_tokens"}
    assert {name for name in ours if ours[name] != theirs[name]} <= keys | logging | same_effect


def test_parquet_jinja_and_a_reward_file_train_end_to_end(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [[{"bytes": picture(tmp_path / "a.png", seed).read_bytes()}] for seed in range(9)]
    problems = ["<image>Find x."] * 8 + ["<image>" + "long " * 200]
    pq.write_table(pa.table({"prompt": problems, "answer": ["3"] * 9, "images": images}), "train.parquet")
    write_jsonl(tmp_path / "val.jsonl", [row()] * 2)
    (tmp_path / "config.yaml").write_text(FILE)
    (tmp_path / "t.jinja").write_text("{{ content | trim }} Use a box.")
    (tmp_path / "r.py").write_text(
        "def score(inputs, k): return [{'overall': i['response_length'] * k} for i in inputs]"
    )
    words = [
        *(
            "config=config.yaml",
            "data.train_files=train.parquet",
            "data.val_files=val.jsonl",
            "data.format_prompt=t.jinja",
        ),
        *(
            "worker.reward.reward_function=r.py:score",
            "worker.reward.reward_function_kwargs={k: 0.1}",
            "trainer.logger=[file]",
        ),
        *(
            f"worker.actor.model.model_path={tiny('qwen2_5_vl')}",
            "data.min_pixels=3136",
            "data.max_response_length=8",
        ),
        *("trainer.total_epochs=2", "--use_cpu"),
    ]
    result = succeed("train", *words)
    assert {"single-process", "rows-skipped"} <= set(result.codes("warning"))
    folder = tmp_path / "checkpoints/easy_r1/demo"
    assert [(m["updates"], m["grad_norm"] > 0) for m in read_jsonl(folder / "metrics.jsonl")] == [(2, True)] * 2
    assert (
        read_jsonl(folder / "rollouts/step-000001.jsonl")[0]["prompt"][0]["content"][1]["text"]
        == "Find x. Use a box."
    )
    assert [m["step"] for m in result.json["validation"] if "pass@2" in m] == [0, 2]
    assert "already-finished" in succeed("train", *words).codes()


def test_overrides_never_bring_easyr1s_defaults_into_a_recipe():
    assert "--lora_alpha" in command("config", "worker.actor.model.lora.alpha=256", recipe="rec-lora").error["fix"]
    result = command(
        "config", "worker.reward.reward_function_kwargs.overlong_buffer_length=9", recipe="qwen3.5-35b-mixed"
    )
    assert result.json["settings"]["reward_function_kwargs"]["max_response_length"] == 8192


def test_mixing_algorithms_or_dialects_is_reported():
    assert command("config", recipe="geometry3k-gspo", algorithm="grpo").error["code"] == "settings-conflict"
    assert "dialects-mixed" in succeed("config", "trainer.max_steps=3", num_generations=4).codes("warning")


def test_flags_are_used_when_derived_values_are_computed(config):
    has(config("--max_completion_length", "4096", "--overwrite_output_dir"), pack_max_length=4 * (512 + 4096))
