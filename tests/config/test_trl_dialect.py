"""TRL's settings and peft_config, from flags and from Python."""

import dataclasses
import json

import pytest
from vlm_grpo.core.findings import InputError
from vlm_grpo.launch.job import Job
from vlm_grpo.resolver.resolve import resolve, resolve_values, settings_yaml

from tests.support.rows import read_jsonl
from tests.support.running import command, settings_of


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--loss_type dapo", {"loss_type": "default", "loss_avg_mode": "token"}),
        ("--loss_type grpo --importance_sampling_level sequence", {"loss_type": "gspo", "loss_avg_mode": "seq"}),
        ("--scale_rewards False", {"adv_estimator": "dr_grpo"}),
        ("--scale_rewards group --multi_objective_aggregation normalize_then_sum", {"adv_estimator": "gdpo"}),
        ("--algorithm gspo --loss_type dapo", {"loss_type": "default", "loss_avg_mode": "token"}),
        (
            "--delta 4 --cast_lm_head_to_fp32 --shuffle_dataset false",
            {"clip_ratio_dual": 4, "fp32_lm_head": True, "shuffle": False},
        ),
        ("--use_bias_correction_kl --beta 0.1", {"kl_penalty": "mse"}),
        ("--num_generations_eval 2 --temperature 0.7", {"val_num_generations": 2, "val_temperature": 0.7}),
        ("--prompts_per_step 4 --optimizer_steps 4 --generation_batch_size 32", {"prompts_per_step": 4}),
        ("--recipe geometry3k-gspo --importance_sampling_level token", {"loss_type": "default"}),
        ("--recipe qwen3.5-35b-mixed --vllm_importance_sampling_correction false", {"rollout_is_threshold": []}),
        ("--dataset_name org/rows --image_root x", {"image_folders": ["x"]}),
        ("--warmup_steps 0.1", {"warmup_steps": 0, "warmup_ratio": 0.1}),
        ("--gradient_accumulation_steps 4 --steps_per_generation 4", {"prompts_per_step": 4}),
        (
            "--use_vllm --vllm_importance_sampling_mode token_truncate --vllm_importance_sampling_cap 2",
            {"rollout_is_threshold": [2, 0], "rollout_is_level": "token", "rollout_is_mode": "truncate"},
        ),
        ("--vllm_importance_sampling_correction", {"rollout_is_threshold": []}),
        (
            "--dataset_name org/rows --eval_strategy epoch",
            {"data_file_paths": ["org/rows"], "val_file_paths": ["org/rows@test"]},
        ),
    ],
)
def test_flags_are_translated(flags, expected):
    settings = resolve(flags.split()).settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "counterpart"),
    [
        ("--loss_type dr_grpo", "--loss_type dapo"),
        ("--scale_rewards batch", "group or none"),
        ("--generation_batch_size 32", "--prompts_per_step 4 --optimizer_steps 4"),
        ("--prompts_per_step 64 --generation_batch_size 8", "--prompts_per_step 1 "),
        ("--use_adaptive_entropy", "entropy_coef"),
        ("--fsdp full_shard auto_wrap", "engine"),
        ("--scale_rewards none --adv_estimator rloo", "Keep one"),
        ("--loss_type sapo --importance_sampling_level sequence", "Keep one"),
    ],
)
def test_a_refusal_names_the_counterpart(flags, counterpart):
    error = command("config", *flags.split()).error
    assert counterpart in error["message"] + error["fix"]


def test_the_later_layer_wins_whichever_name_it_uses(tmp_path):
    (file := tmp_path / "a.yaml").write_text("scale_rewards: false\nloss_avg_mode: seq\n")
    settings = settings_of(config=file, adv_estimator="rloo", loss_type="dapo")
    assert (settings.adv_estimator, settings.loss_avg_mode) == ("rloo", "token")


def test_ranks_get_the_settings_that_the_launcher_resolved(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "importance_sampling_level: sequence\nvllm_importance_sampling_cap: 9\n"
    )
    words = ["--config", str(file), "--loss_type", "dapo", "--use_vllm", "--vllm_importance_sampling_correction"]
    job = Job.of("train", words, resolved := resolve(words), [])
    file.write_text(settings_yaml(job.settings))
    assert resolve([*job.flags, "--config", str(file)]).settings == resolved.settings


def test_trls_corrected_kl_has_the_gradient_of_mse_on_policy():
    import torch
    from vlm_grpo.algorithms.kl import kl_estimate

    policy, reference = -torch.rand(2, 9, generator=torch.Generator().manual_seed(0)) * 3
    policy.requires_grad_()
    theirs = kl_estimate(policy, reference, "k3") * (policy - policy.detach()).exp()
    gradients = [torch.autograd.grad(one.sum(), policy) for one in (theirs, kl_estimate(policy, reference, "mse"))]
    torch.testing.assert_close(*gradients)


def test_peft_config_as_json_and_as_the_file_that_peft_writes(tmp_path):
    from peft import LoraConfig

    fields = {"r": 4, "target_modules": ["v_proj", "q_proj"], "exclude_modules": ["0.self_attn.q_proj"]}
    LoraConfig(task_type="CAUSAL_LM", **fields).save_pretrained(tmp_path)
    for given in (fields, tmp_path, tmp_path / "adapter_config.json"):
        settings = settings_of(peft_config=given)
        assert (settings.use_peft, settings.lora_r, settings.lora_alpha) == (True, 4, 8)
        assert settings.lora_target_modules == ["q_proj", "v_proj"]
        assert settings.lora_exclude_modules == r"(.*\.)?(0\.self_attn\.q_proj)"


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"init_lora_weights": False},
        {"layers_to_transform": 0},
        {"target_modules": ".*q"},
    ],
)
def test_what_plain_lora_lacks_is_refused(fields):
    assert f"peft_config.{next(iter(fields))}" in command("config", peft_config=fields).error["message"]


def config_class(source):
    if source == "trl":
        return pytest.importorskip("trl").GRPOConfig
    from transformers import TrainingArguments

    fields = [("num_generations", int, 8), ("max_completion_length", int, 512), ("beta", float, 0.0)]
    fields += [("loss_type", str, "dapo"), ("scale_rewards", str, "group")]
    return dataclasses.make_dataclass("GRPOConfig", fields, bases=(TrainingArguments,))


def test_a_subclass_of_the_config_cannot_hide_a_setting():
    mine = dataclasses.make_dataclass("Mine", [("use_adaptive_entropy", bool, True)], bases=(config_class("own"),))
    with pytest.raises(InputError, match="use_adaptive_entropy"):
        resolve_values({}, trl_config=mine(output_dir="o", use_cpu=True, bf16=False))


@pytest.mark.parametrize("source", ["transformers", "trl"])
def test_the_arguments_of_grpo_trainer_train(run, source):
    from peft import LoraConfig
    from vlm_grpo.api import train

    states = []

    def scheduled(completions, trainer_state, **_):
        states.append((trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        return [index % 2 for index in range(len(completions))]

    values = {"use_cpu": True, "bf16": False, "num_generations": 4, "max_completion_length": 4, "max_steps": 3}
    args = config_class(source)(output_dir=str(run["output_dir"]), scale_rewards="none", **values)
    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}], "answer": "1"} for n in range(4)]
    lora = LoraConfig(r=2, target_modules=["q_proj"])
    train(model=run["model_name_or_path"], args=args, train_dataset=rows, reward_funcs=scheduled, peft_config=lora)
    assert states[-3:] == [(0, 3, 0), (1, 3, 0.5), (2, 3, 1)]
    saved = settings_of(config=run["output_dir"] / "config.yaml")
    assert (saved.beta, saved.loss_avg_mode, saved.adv_estimator) == (0, "token", "dr_grpo")
    assert json.loads((run["output_dir"] / "adapter/adapter_config.json").read_text())["r"] == 2
    assert len(read_jsonl(run["output_dir"] / "metrics.jsonl")) == 3
