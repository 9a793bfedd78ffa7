import dataclasses
import inspect
import json
import re
import subprocess
import sys

import pytest
from vlm_grpo.config.components import Config
from vlm_grpo.config.foreign import FOREIGN
from vlm_grpo.config.schema import Settings

from tests.support.running import ROOT, command, succeed


def settings(*words):
    return succeed("config", *words).json["settings"]


def test_flags_are_spelled_as_in_vlm_r1():
    words = "--bf16 --use-peft T --gradient_checkpointing=no --reward_funcs format accuracy --beta 1 --beta 1e-2"
    found = settings(*words.split(), "--data_file_paths", "a b.jsonl:c.jsonl", "--max_steps", "-1")
    assert (found["bf16"], found["use_peft"], found["gradient_checkpointing"]) == (True, True, False)
    assert (found["reward_funcs"], found["beta"]) == (["format", "accuracy"], 0.01)
    assert found["data_file_paths"] == ["a b.jsonl", "c.jsonl"]


def test_defaults_match_vlm_r1s_actual_behaviour():
    expected = {"temperature": 1, "top_k": None, "max_prompt_length": None, "beta": 0.04, "learning_rate": 1e-6}
    assert settings().items() >= (expected | {"num_generations": 8, "lr_scheduler_type": "linear"}).items()


@pytest.mark.parametrize(
    ("words", "prompts", "micro"),
    [
        ("", 1, 8),
        ("--per_device_train_batch_size 2 --gradient_accumulation_steps 4", 1, 2),
        ("--per_device_train_batch_size 8 --gradient_accumulation_steps 2 --nproc_per_node 8 --nnodes 2", 32, 8),
        ("--prompts_per_step 5 --per_device_train_batch_size 3", 5, 3),
        ("--prompts_per_step 5 --num_generations 16", 5, 16),
    ],
)
def test_batch_arithmetic(words, prompts, micro):
    batch = succeed("config", *words.split()).json["batch"]
    assert (batch["prompts_per_step"], batch["micro_batch_size"]) == (prompts, micro)


@pytest.mark.parametrize("size", [1, 3, 7, 10])
def test_an_impossible_batch_gets_the_arithmetic_and_fixes_that_work(size):
    words = ["--per_device_train_batch_size", size, "--gradient_accumulation_steps", 3]
    error = command("config", *words).error
    assert f"= {size * 3} replies" in error["message"]
    fixes = re.findall(r"(--\w+) (\d+)", error["fix"])
    assert len(fixes) >= 3
    for fix in fixes:
        succeed("config", *words, *fix)


@pytest.mark.parametrize(
    ("words", "code", "hint"),
    [
        ("--learning_rat 1", "setting-unknown", "--learning_rate"),
        ("--learning_rate fast", "bad-value", "learning rate"),
        ("--learning_rate nan", "bad-value", "learning rate"),
        ("--learning_rate", "bad-argument", "learning rate"),
        ("--num_generations 1", "settings-conflict", "group size"),
        ("--bf16 maybe", "bad-value", "bfloat16"),
        ("--processor_kwargs {a}", "bad-value", "JSON"),
        ("--data_file_paths a b", "bad-argument", "colons"),
        ("--data_file_paths a:b --image_folders x", "list-lengths-differ", "data_file_paths"),
        ("--data_file_paths a:b --reward_method mcq", "list-lengths-differ", "data_file_paths"),
        ("--data_file_paths a --reward_method all_mach", "reward-unknown", "all_match"),
        ("--reward_funcs acuracy", "reward-unknown", "accuracy"),
        ("--reward_weights 1", "list-lengths-differ", "reward_funcs"),
        ("--question_template {question}", "settings-conflict", "{Question}"),
        ("--fp16", "setting-unsupported", "--fp16"),
        ("--optim adafactor", "bad-value", "--optim"),
        ("--torch_dtype float16", "setting-unsupported", "bfloat16"),
        ("--top_k 1", "settings-conflict", "top_k"),
        ("stray", "bad-argument", "--config"),
    ],
)
def test_bad_settings(words, code, hint):
    result = command("config", *words.split())
    assert (result.status, result.error["code"]) == (2, code) and hint in result.error["fix"]


@pytest.mark.parametrize(
    "words", ["--lora_r 4", "--use_peft --lora_dropout 0.1", "--dataset-name x", "--epsilon 0.1"]
)
def test_a_setting_without_effect_is_reported(words):
    assert succeed("config", *words.split()).codes() == ["setting-no-effect"]


def test_values_that_match_the_default_behaviour_cause_no_finding():
    assert succeed("config", "--use_vllm", "False", "--report_to", "none", "--optim", "adamw_torch").codes() == []


def test_a_sampling_filter_is_accepted_with_a_warning():
    assert succeed("config", top_p=0.9).codes("warning") == ["sampling-truncated"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_defaults_that_flags_override(tmp_path, encoding):
    lines = ["learning_rate: 1e-5", "beta: 0.5", "run-name: 7", "save_strategy: no", "reward_funcs: format"]
    lines += ["data_file_paths: [a, b]", "top_k:", "env:", "  OPENAI_API_KEY: secret"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    result = succeed("config", config=tmp_path / "c.yaml", beta=0)
    expected = {
        "learning_rate": 1e-5,
        "beta": 0,
        "run_name": "7",
        "save_strategy": "no",
        "reward_funcs": ["format"],
    }
    assert result.json["settings"].items() >= expected.items()
    assert "secret" not in json.dumps(result.json)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("beta: 0\nbeat: 1", 2),
        ("beta: 0\n\nbeta: 1", 3),
        ("beta: 0\nseed: x", 2),
        ("beta: 0\nseed: true", 2),
        ("beta: 0\n\tseed: 1", 2),
        ("seed: !!python/object/apply:os.getpid []", 1),
        ("- a", None),
        ("processor_kwargs: &a {b: *a}", None),
    ],
)
def test_an_error_in_a_config_file_names_the_file_and_line(tmp_path, text, line):
    (tmp_path / "c.yaml").write_text(text)
    error = command("config", config=tmp_path / "c.yaml").error
    assert (error["file"], error.get("line")) == (str(tmp_path / "c.yaml"), line)


def test_every_setting_is_read_by_something():
    declaring = ("schema.py", "rules.py", "unused.py", "reference.py")
    source = "".join(path.read_text() for path in (ROOT / "runtime").rglob("*.py") if path.name not in declaring)
    unread = {name for name in Settings.model_fields if not re.search(rf"settings\.{name}\b", source)}
    in_a_config = {field.name for kind in Config.__subclasses__() for field in dataclasses.fields(kind)}
    read_from_a_config = {name for name in in_a_config if re.search(rf"(config(\.\w+)?|loss)\.{name}\b", source)}
    assert in_a_config == read_from_a_config
    unread -= read_from_a_config
    read_by_properties = set(re.findall(r"self\.(\w+)", inspect.getsource(Settings)))
    assert unread <= read_by_properties
    assert not FOREIGN.keys() & Settings.model_fields.keys()


@pytest.mark.parametrize("words", ["--help", "train --help", "demo --help", "config --bf16"])
def test_help_and_config_do_not_import_torch(words):
    code = f"import sys; from vlm_grpo.cli.main import main; assert main({words.split()}) == 0; "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_upstream_launches_resolve_to_upstreams_batch(shared):
    launches = json.loads((shared / "commands/vlm_r1.json").read_text())
    for name, words in launches.items():
        batch = succeed("config", *words, nproc_per_node=8).json["batch"]
        assert batch["prompts_per_step"] == (4 if name == "run_grpo_gui" else 16)
