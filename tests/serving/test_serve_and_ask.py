import json
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from vlm_grpo.data.templates import TASK_TEMPLATES
from vlm_grpo.generation.sampler import Request

from tests.support.exports import export, load
from tests.support.loopback_server import chat, serving
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import Parts, command, succeed
from tests.support.vllm import free_port, with_vllm

PRINTABLE_TOKENS = 94


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    """A merged LoRA adapter, with a template and a pixel limit of its own."""
    folder = tmp_path_factory.mktemp("serving")
    model = load(base := shutil.copytree(tiny("qwen2_5_vl"), folder / "base"))
    # Make the model write only ASCII. vLLM drops the bytes of an incomplete character at the end of a reply.
    model.get_input_embeddings().weight.data[PRINTABLE_TOKENS:] *= 0.1
    model.save_pretrained(base)
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder / "lora")
    export(
        folder / "lora", folder / "my model", question_template="Find {Question}.", min_pixels=784, max_pixels=6272
    )
    return folder / "my model"


@pytest.fixture
def image(tmp_path):
    return picture(tmp_path / "a.png", size=(400, 200))


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def rendered(*words, **values):
    return shlex.split(succeed("serve", *words, **values).json["command"])


def value_of(words, flag):
    return words[words.index(flag) + 1]


@pytest.mark.slow
def test_the_real_vllm_serves_an_export_and_answers_as_the_trainers_sampler(exported, image, tmp_path):
    images = [image, picture(tmp_path / "b.png", 1, (60, 90))]
    question = {
        "model_name_or_path": exported,
        "question": "the cell",
        "max_completion_length": 12,
        "use_cpu": True,
    }
    local = [succeed("ask", **question, image=images[:count] or None).json for count in range(3)]
    assert local[0]["reply"] != local[1]["reply"] and all(answer["reply"].isascii() for answer in local)
    launch = with_vllm("python", Path(__file__).with_name("serve_and_ask.py"), exported, *images)
    done = subprocess.run(launch, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-5000:]
    served = json.loads(done.stdout)
    assert served["status"] == 143 and served["serve"]["model"] == "my model"
    assert served["answers"] == local


def test_a_local_answer_equals_the_reply_of_the_training_sampler(exported, image, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("<image>the cell", image="a.png")])
    parts = Parts(exported, rows, question_template="Find {Question}.", beta=0)
    (group,) = parts.sampler.sample([Request(parts.prompts[0], 1, None)], 0)
    question = {
        "model_name_or_path": exported,
        "image": image,
        "question": "the cell",
        "max_completion_length": 12,
    }
    answer = succeed("ask", **question, use_cpu=True).json
    assert answer["reply"] == group.completions[0].text != "" and answer["prompt"] == "Find the cell."
    sampled = [succeed("ask", **question, use_cpu=True, temperature=1, seed=s).json["reply"] for s in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_boxes_are_drawn_in_pixels_of_the_original(exported, image, tmp_path):
    reply = '<think>[1, 1, 2, 2]</think><answer>[{"bbox_2d": [28, 14, 84, 42], "label": "cell\\u001b"}]</answer>'
    with serving(chat(reply)) as (url, _):
        answer = succeed(
            "ask", endpoint=url, model_name_or_path=exported, image=image, question="it", draw=tmp_path / "d.png"
        ).json
    # Under the export's limit, the model sees 112 x 56.
    assert answer["boxes"] == [{"bbox_2d": [100, 50, 300, 150], "label": "cell\x1b"}]
    drawn, original = Image.open(tmp_path / "d.png"), Image.open(image)
    assert drawn.getpixel((200, 150)) == drawn.getpixel((300, 100)) == (230, 25, 75)
    assert drawn.getpixel((200, 120)) == original.getpixel((200, 120))


def test_a_server_is_asked_without_torch(exported, image, tmp_path):
    code = "import sys, vlm_grpo.cli.main as m; sys.exit(m.main(sys.argv[1:]) or 'torch' in sys.modules)"
    with serving(chat("(900,900),(-5,2000)\x1b[2J")) as (url, calls):
        words = ["ask", "--endpoint", url, "--model_name_or_path", exported, "--image", image, "--question", "it"]
        words += ["--reply_box_frame", "norm1000", "--draw", tmp_path / "d.jpg"]
        done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "(900,900),(-5,2000)\\x1b[2J\n"), done.stderr
    assert calls[-1].json["messages"][0]["content"][1] == {"type": "text", "text": "Find it."}


def test_ask_uses_the_config_of_a_run_folder(tiny, image, tmp_path):
    run = shutil.copytree(tiny("qwen3_5"), tmp_path / "run")
    (run / "run.json").write_text('{"format_version": 1}')
    (run / "config.yaml").write_text("task_type: rec\nmax_completion_length: 9\nmodel_adapter: never.py\n")
    with serving(chat("no</think>[0, 0, 500, 500]", finish_reason="length")) as (url, calls):
        result = succeed("ask", endpoint=url, model_name_or_path=run, image=image, question="it")
    assert result.json["prompt"] == TASK_TEMPLATES["rec"].format(Question="it") and result.codes() == ["reply-cut"]
    assert result.json["reply"].startswith("<think>") and result.json["boxes"][0]["bbox_2d"] == [0, 0, 200, 100]
    assert calls[-1].json["max_tokens"] == 9


def test_mistakes_in_a_question_are_reported_before_it_is_sent(exported, image):
    with serving(chat("x")) as (url, calls):
        for values, code in (
            ({"endpoint": None}, "bad-argument"),
            ({"image": image.with_name("gone.png")}, "image-missing"),
            ({"question": "<image> or <image>?"}, "media-count"),
            ({"draw": image, "reply_box_frame": "unit"}, "bad-argument"),
            ({"draw": image.with_name("d.png")}, "bad-argument"),
            ({"question_template": "no place"}, "bad-value"),
            ({"model_name_or_path": exported, "max_pixels": 9000}, "settings-conflict"),
        ):
            result = command("ask", **{"endpoint": url, "image": image, "question": "it"} | values)
            assert (result.status, result.error["code"]) == (2, code)
    assert calls == []


def test_the_default_server_is_private_and_fits_the_model(exported):
    result = succeed("serve", exported)
    words = shlex.split(result.json["command"])
    assert words[:4] == ["VLLM_NO_USAGE_STATS=1", "vllm", "serve", str(exported)] and result.codes() == []
    assert (value_of(words, "--host"), value_of(words, "--max-model-len")) == ("127.0.0.1", "4096")
    assert "--trust-remote-code" not in words and result.json["url"] == "http://127.0.0.1:8000/v1"
    assert succeed("serve", exported, host="0.0.0.0").codes() == ["server-open"]
    words = rendered(exported, "--devices", "2,3", "--", "--seed", "$(x); y")
    assert "CUDA_VISIBLE_DEVICES=2,3" in words and value_of(words, "--tensor-parallel-size") == "2"
    assert words[-2:] == ["--seed", "$(x); y"]


def test_the_ascend_commands_have_the_flags_of_each_target(exported, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    config = (exported / "config.json").read_bytes()
    words = rendered(exported, target="ascend-910b")
    assert {"--enforce-eager", "PYTORCH_NPU_ALLOC_CONF=max_split_size_mb:256"} <= set(
        words
    ) and "--dtype" not in words
    words = rendered(exported, target="ascend-300i-duo", docker=True, devices=3)
    assert value_of(words, "--dtype") == json.loads(value_of(words, "--hf-overrides"))["dtype"] == "float16"
    assert words[words.index("vllm") - 1].endswith("-310p") and value_of(words, "-p") == "127.0.0.1:8000:8000"
    assert {"/dev/davinci3", "/dev/davinci_manager", f"{exported}:/model:ro", "VLLM_API_KEY"} <= set(words)
    assert "made-up-key" not in " ".join(words) and (exported / "config.json").read_bytes() == config
    result = succeed("serve", exported, target="xllm")
    assert {"--backend=vlm", f"--model={exported}", "--model_id=my model"} <= set(
        shlex.split(result.json["command"])
    )
    assert "hardware-untested" in result.codes("note")


@pytest.mark.parametrize(
    "values",
    [
        {"max_model_len": 5000},
        {"tensor_parallel_size": 3},
        {"target": "ascend-300i-duo", "dtype": "bfloat16"},
        {"target": "xllm", "max_images": 2},
        {"docker": True},
    ],
)
def test_a_server_that_could_not_start_is_refused(exported, values):
    assert command("serve", exported, **values).error["code"] == "settings-conflict"


def test_a_folder_that_cannot_be_served_is_refused(exported, tiny, tmp_path):
    assert command("serve", exported.parent / "lora").error["code"] == "export-needed"
    folder = shutil.copytree(exported, tmp_path / "copy")
    for pattern, lacking in (
        ("*.jinja", "chat template"),
        ("*processor*", "processor"),
        ("*.safetensors", "missing"),
    ):
        for path in folder.glob(pattern):
            path.unlink()
        assert lacking in command("serve", folder).error["message"]
    export(tiny("idefics3"), tmp_path / "smol", max_pixels=1000)
    assert succeed("serve", tmp_path / "smol").codes() == ["pixels-not-served"]


def test_execute_reports_what_went_wrong(exported, tmp_path):
    assert command("serve", exported, execute=True, program=tmp_path / "absent").status == 3
    failed = command("serve", exported, execute=True, program="false", port=free_port())
    assert (failed.status, failed.error["code"]) == (1, "server-failed")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("serve", exported, execute=True, program="false", port=taken.getsockname()[1])
    assert result.error["code"] == "port-unusable"
