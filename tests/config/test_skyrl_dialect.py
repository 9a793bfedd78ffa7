"""SkyRL's dotted keys."""

import contextlib

import pytest
from vlm_grpo.core.findings import InputError
from vlm_grpo.resolver.dialects.skyrl_keys import SKYRL
from vlm_grpo.resolver.resolve import resolve

from tests.support.rows import read_jsonl, write_jsonl
from tests.support.running import command, settings_of, succeed

A = "trainer.algorithm"
# The keys of SkyRL's Geometry3K launch that have an effect, and a few that have none.
GEOMETRY = f"""
    data.train_data=['t.parquet'] data.val_data=['v.parquet'] trainer.policy.model.path=Qwen/Qwen3-VL-8B-Instruct
    trainer.epochs=6 trainer.train_batch_size=128 trainer.policy_mini_batch_size=64 trainer.ckpt_interval=5
    trainer.micro_train_batch_size_per_gpu=4 trainer.max_prompt_length=1024 {A}.use_kl_loss=false
    generator.sampling_params.max_generate_length=2048 generator.max_turns=3 generator.n_samples_per_prompt=4
    environment.env_class=geometry3k {A}.loss_reduction=token_mean_legacy trainer.resume_mode=null
    trainer.placement.critic_num_gpus_per_node=8 generator.batched=false trainer.critic.optimizer_config.lr=1
""".split()


def test_the_geometry_launch_gives_the_values_of_our_recipe():
    resolved, recipe = resolve(GEOMETRY), settings_of(recipe="skyrl-geometry3k")
    own_choices = {"data_file_paths", "val_file_paths", "max_episode_length", "save_total_limit"}
    for name in {name for name in type(recipe).model_fields if recipe.changed(name)} - own_choices:
        expected = "constant_with_warmup" if name == "lr_scheduler_type" else getattr(recipe, name)
        assert getattr(resolved.settings, name) == expected, name
    notes = " ".join(finding.message for finding in resolved.findings)
    assert all(key in notes for key in ("generator.batched", "trainer.critic.optimizer_config.lr", "legacy"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", {"beta": 1e-3, "kl_penalty": "low_var_kl", "clip_ratio_dual": None, "val_temperature": 0}),
        (f"{A}.policy_loss_type=dual_clip {A}.clip_ratio_c=10", {"loss_type": "default", "clip_ratio_dual": 10}),
        (
            f"{A}.policy_loss_type=gspo {A}.loss_reduction=sequence_mean",
            {"loss_type": "gspo_token", "loss_avg_mode": "seq"},
        ),
        (f"{A}.policy_loss_type=cispo", {"loss_type": "cispo", "epsilon": 1, "epsilon_high": 4}),
        (f"{A}.grpo_norm_by_std=false", {"adv_estimator": "dr_grpo"}),
        (
            f"{A}.use_kl_loss=false {A}.use_kl_in_reward=true {A}.kl_estimator_type=k1",
            {"kl_in_reward": True, "kl_penalty": "kl"},
        ),
        (f"{A}.kl_ctrl.type=adaptive", {"kl_type": "fixed"}),
        (f"{A}.use_entropy_loss=true", {"entropy_coef": 0.01}),
        (f"{A}.use_tis=true {A}.tis_imp_ratio_cap=3", {"rollout_is_threshold": [3, 0]}),
        (
            f"{A}.off_policy_correction.tis_ratio_type=sequence",
            {"rollout_is_threshold": [5, 0], "rollout_is_level": "sequence"},
        ),
        (f"{A}.dynamic_sampling.type=filter", {"online_filtering": True, "max_try_make_batch": 30}),
        ("trainer.policy.optimizer_config.num_warmup_steps=160", {"warmup_steps": 40}),
        ("trainer.policy.model.lora.rank=8", {"use_peft": True, "lora_r": 8, "lora_alpha": 16}),
        ("generator.max_input_length=4000 --max_completion_length 96", {"max_episode_length": 4096}),
        ("generator.eval_sampling_params.top_p=0.7", {"val_temperature": 1, "val_top_p": 0.7}),
        (
            "generator.inference_engine.engine_init_kwargs.max_model_len=9000 "
            "generator.inference_engine.engine_init_kwargs.a.b=1",
            {"vllm_max_model_len": 9000, "vllm_engine_kwargs": {"a": {"b": 1}}},
        ),
        (
            "trainer.resume_mode=from_path trainer.resume_path=r/checkpoint-5",
            {"resume_from_checkpoint": "r/checkpoint-5"},
        ),
        ("trainer.eval_interval=-1 data.val_data=[v]", {"val_file_paths": []}),
        ('environment.env_class=a --env_classes {"a":"p.py:A"}', {"env": None}),
        ("environment.env_class=gsm8k", {"env": "none", "reward_funcs": ["gsm8k"]}),
        ("environment.env_class=aime --reward_funcs dapo", {"env": "none", "reward_funcs": ["dapo"]}),
    ],
)
def test_keys_are_translated(keys, expected):
    settings = resolve(["trainer.policy.model.path=m", *keys.split()]).settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    "key",
    [
        f"{A}.advantage_estimator=gae",
        f"{A}.policy_loss_type=clip_cov",
        f"{A}.loss_reduction=prompt_mean",
        f"{A}.use_kl_in_reward=true",
        f"{A}.temperature=0.5",
        f"{A}.zero_variance_filter=true",
        "trainer.strategy=megatron",
        "trainer.train_batch_size=0",
        "trainer.resume_mode=from_path",
        "generator.sampling_params.stop=[x]",
        "generator.n_sample_per_prompt=4",
        "environment.env_class=search",
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(key):
    assert key.partition("=")[0] in command("config", key).error["message"]


def test_every_key_changes_a_setting_or_gets_a_finding():
    base = resolve(["generator.batched=false"])
    for key in SKYRL.names:
        default = SKYRL.defaults.get(key)
        value = (
            not default if isinstance(default, bool) else abs(default) * 2 + 1 if isinstance(default, int) else 0.5
        )
        with contextlib.suppress(InputError):  # a refusal is a finding too
            other = resolve(["generator.batched=false", f"{(name := key.replace('*', 'x'))}={value}"])
            assert other.settings != base.settings or any(name in one.message for one in other.findings), key


def test_keys_override_a_recipe_without_skyrls_defaults():
    settings = resolve(["--recipe", "skyrl-maze", "trainer.train_batch_size=16", "generator.max_turns=9"]).settings
    assert settings == settings_of(recipe="skyrl-maze", prompts_per_step=16, max_turns=9)
    assert "--beta" in command("config", "--recipe", "skyrl-maze", f"{A}.use_kl_loss=false").error["fix"]


def test_a_nested_file_is_read_and_its_lines_are_named(tmp_path):
    (file := tmp_path / "sky.yaml").write_text("trainer:\n  epochs: 4\n  strategy: fsdp\n")
    assert settings_of(config=file).num_train_epochs == 4
    file.write_text("trainer:\n  epochs: 4\n  strategy: megatron\n")
    assert command("config", config=file).error["line"] == 3


def test_a_launch_trains_episodes(run, tmp_path):
    prompt = [{"role": "user", "content": "Find x."}]
    rows = [{"prompt": prompt, "env_class": "geometry3k", "reward_spec": {"ground_truth": str(n)}} for n in (1, 2)]
    keys = f"""
        data.train_data=['{write_jsonl(tmp_path / "sky.jsonl", rows)}'] environment.env_class=geometry3k
        trainer.policy.model.path={run["model_name_or_path"]} trainer.ckpt_path={tmp_path / "sky"}
        trainer.train_batch_size=2 trainer.policy_mini_batch_size=1 trainer.logger=console generator.max_turns=2
        generator.sampling_params.max_generate_length=4 trainer.max_prompt_length=2000
    """
    succeed("train", *keys.split(), use_cpu=True)
    (step,) = read_jsonl(tmp_path / "sky/metrics.jsonl")
    assert step["updates"] == 2 and "rewards/env" in step
