"""Tests that do not need vLLM: the choice of sampler, the settings, the checksum audit and the gateway."""

from contextlib import ExitStack, closing

import httpx
import pytest
from transformers import AutoConfig
from vlm_grpo.config.components import ColocatedVllmConfig, SamplerConfig, VllmServerConfig
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, RunError
from vlm_grpo.data.example import Media
from vlm_grpo.generation.choice import choose_sampler_for_videos
from vlm_grpo.generation.vllm.colocated import memory_share, start_up_fix
from vlm_grpo.generation.vllm.gateway import opened_gateway
from vlm_grpo.generation.vllm.pool import Pool
from vlm_grpo.generation.vllm.prompts import Placeholders
from vlm_grpo.generation.vllm.remote import Remote
from vlm_grpo.generation.vllm.server_setup import checked_dtype
from vlm_grpo.generation.vllm.weights import Audit
from vlm_grpo.models.encoding import probe
from vlm_grpo.models.families.registry import FAMILIES
from vlm_grpo.training.model_setup import open_model

from tests.support.loopback_server import serving
from tests.support.rows import picture, video_rows, write_jsonl
from tests.support.running import command, settings_of, succeed
from tests.support.vllm import free_port

URL = "http://127.0.0.1:8000"


def test_without_an_accelerator_a_config_falls_back_and_a_named_rollout_is_refused(run):
    for named in ({"rollout": "vllm"}, {"rollout": "vllm_server", "vllm_server_urls": URL}):
        result = command("train", **run, **named)
        assert (result.status, result.error["code"]) == (3, "vllm-unavailable")
    assert succeed("train", **run | {"max_steps": 1}, use_vllm=True).codes() == ["vllm-fallback"]


def test_easyr1s_keys_become_the_vllm_settings():
    keys = ["tensor_parallel_size=4", "dtype=fp32", "name=vllm", "n=2", "limit_images=3"]
    settings = succeed("config", *(f"worker.rollout.{key}" for key in keys)).json["settings"]
    expected = {"use_vllm": True, "rollout": None, "vllm_tensor_parallel_size": 4, "vllm_dtype": "float32"}
    assert settings.items() >= (expected | {"vllm_limit_images": 3, "vllm_gpu_memory_utilization": 0.6}).items()
    assert command("config", "worker.rollout.name=sglang").error["code"] == "bad-value"


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"rollout": "vllm_server"}, "setting-missing"),
        ({"vllm_server_urls": "127.0.0.1:8000"}, "bad-value"),
        ({"vllm_server_urls": f"{URL},{URL}1"}, "bad-value"),
        ({"vllm_server_urls": [URL, f"{URL}/v1/"]}, "bad-value"),
        ({"vllm_server_urls": "http://me:hunter2@127.0.0.1"}, "bad-value"),
        ({"vllm_server_urls": URL, "vllm_router_url": f"{URL}?key=hunter2"}, "bad-value"),
        ({"use_vllm": True, "vllm_engine_kwargs": {"logprobs_mode": "raw_logprobs"}}, "settings-conflict"),
        ({"use_vllm": True, "vllm_engine_kwargs": {"dtype": "half"}}, "settings-conflict"),
        ({"use_vllm": True, "vllm_mode": "server"}, "setting-unsupported"),
    ],
)
def test_bad_settings_are_refused_without_quoting_a_password(values, code):
    result = command("config", **values)
    assert (result.status, result.error["code"]) == (2, code) and "hunter2" not in result.stderr


def test_settings_of_the_other_mode_are_reported():
    for values in ({"vllm_server_urls": URL, "vllm_dtype": "bf16"}, {"use_vllm": True, "vllm_retries": 1}):
        assert succeed("config", **values).codes() == ["setting-no-effect"]


def test_the_audit_follows_copies_exactly_and_fused_tensors_by_layer():
    def sent(norm, query):
        return {
            "model.layers.0.norm.weight": "n0",
            "model.layers.1.norm.weight": norm,
            "model.layers.0.q.weight": query,
        }

    def held(norm, fused):
        return {
            "tp0:lm.layers.0.norm.weight": "n0",
            "tp0:lm.layers.1.norm.weight": norm,
            "tp0:lm.layers.0.qkv.weight": fused,
        }

    blank = dict.fromkeys(held("", ""), "zeros")
    with pytest.raises(RunError, match="was sent with new values"):
        Audit(blank).verify(sent("n1", "q"), blank, "the sampler")
    audit = Audit(blank)
    for _ in range(2):  # a step that changes nothing is not an error
        audit.verify(sent("n1", "q"), held("n1", "qkv"), "the sampler")
    with pytest.raises(RunError, match=r"that of model\.layers\.1\.norm"):
        audit.verify(sent("n1'", "q"), held("garbled", "qkv"), "the sampler")
    with pytest.raises(RunError, match=r"layers\.0\.q\.weight was sent with new values"):
        audit.verify(sent("n1'", "q'"), held("n1'", "qkv"), "the sampler")
    audit.verify(sent("n1'", "q'"), held("n1'", "qkv'"), "the sampler")


@pytest.mark.parametrize(
    ("status", "config", "words"),
    [
        (404, {}, "no routes for training"),
        (200, {}, "not a supported release"),
        (200, {"model_config": {"logprobs_mode": "raw_logprobs"}, "weight_transfer_config": None}, "temperature"),
    ],
)
def test_a_server_that_was_started_for_serving_only_is_told_how_to_start(status, config, words):
    with (
        serving(lambda _: (status, {"vllm_config": config})) as (url, _),
        closing(Remote(url, "VLLM_API_KEY", 60)) as server,
        pytest.raises(InputError, match=f"(?s){words}.*Start it as: the command"),
    ):
        checked_dtype(server, VllmServerConfig.of(settings_of()), "the command")


def test_the_gateway_keeps_sessions_together_skips_dead_servers_and_guards_its_routes(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "inner")
    monkeypatch.setenv("VLM_GRPO_GATEWAY_KEY", "outer")
    with ExitStack() as stack:
        running = [stack.enter_context(serving(lambda _, name=name: (200, name))) for name in "ab"]
        urls, findings = [f"http://127.0.0.1:{free_port()}", *(url for url, _ in running)], []
        pool = Pool(
            [stack.enter_context(closing(Remote(url, "VLLM_API_KEY", 60))) for url in urls], findings.append
        )
        gateway = stack.enter_context(opened_gateway(VllmServerConfig.of(settings_of()), pool))
        client = stack.enter_context(
            httpx.Client(base_url=gateway, headers={"Authorization": "Bearer outer"}, timeout=60, trust_env=False)
        )

        def chat(**headers):
            return client.post("/v1/chat/completions", json={}, headers=headers)

        assert gateway.startswith("http://127.0.0.1:") and chat().status_code == 503
        pool.admit(urls)
        one, two, *again = (chat(**{"x-session-id": session}).json() for session in "121221")
        assert one != two and again == [one, two, two, one]
        assert [finding.code for finding in findings] == ["vllm-server-dropped"]
        assert chat(Authorization="Bearer inner").status_code == 401
        assert client.post("/update_weights", json={}).status_code == 404
    assert {call.headers["authorization"] for _, calls in running for call in calls} == {"Bearer inner"}


def test_the_gateway_stays_on_loopback_without_a_key(monkeypatch):
    monkeypatch.delenv("VLM_GRPO_GATEWAY_KEY", raising=False)
    settings = settings_of(vllm_gateway_host="0.0.0.0")
    with (
        pytest.raises(InputError, match="VLM_GRPO_GATEWAY_KEY"),
        opened_gateway(VllmServerConfig.of(settings), Pool([], print)),
    ):
        pass


@pytest.mark.parametrize(("text", "falls_back"), [("Describe <video>", True), ("Describe\n<video>", False)])
def test_qwen3_videos_after_text_get_the_built_in_sampler(tiny, tmp_path, text, falls_back):
    video_rows(tmp_path)
    rows = write_jsonl(tmp_path / "one.jsonl", [{"prompt": text, "videos": ["short.mp4"], "answer": "x"}])
    values = {"model_name_or_path": tiny("qwen3_vl"), "data_file_paths": rows, "output_dir": tmp_path / "run"}
    values |= {"prompts_per_step": 1, "max_steps": 1, "max_completion_length": 2, "num_generations": 2}
    result = succeed("train", **values, use_vllm=True, use_cpu=True)
    assert ("the text before a <video>" in result.stderr) == falls_back


def test_gemma3_histories_lose_only_the_line_breaks_of_the_processor(tiny, tmp_path):
    encoder, image = (
        open_model(settings_of(model_name_or_path=tiny("gemma3")))[1],
        Media(str(picture(tmp_path / "a.png"))),
    )
    prompt = encoder.encode(probe(image, image, "a\n", image, "\nb", image))
    placeholders = Placeholders(encoder)
    sampled = [encoder.tokenizer.eoi_token_id, 5]
    history = prompt.token_ids.tolist() + sampled
    assert placeholders.in_history(history, []) == placeholders.in_prompt(prompt) + sampled
    assert encoder.measure(prompt.example, [(64, 48)] * 4) == len(prompt)


@pytest.mark.parametrize(
    ("family", "values"), [("qwen2_5_vl", {"vllm_server_urls": URL}), ("smolvlm", {"use_vllm": True})]
)
def test_videos_that_vllm_cannot_take_get_the_built_in_sampler_unless_vllm_was_named(family, values):
    console, model_family, settings = (
        Console(),
        FAMILIES[family](AutoConfig.for_model(family)),
        settings_of(**values),
    )
    assert choose_sampler_for_videos(SamplerConfig.of(settings), model_family, console) == "builtin"
    assert [(finding.code, "video" in finding.message) for finding in console.findings] == [
        ("vllm-fallback", True)
    ]
    with pytest.raises(InputError, match="media-unsupported"):
        choose_sampler_for_videos(
            SamplerConfig.of(settings.with_values(rollout=wanted_sampler(settings))), model_family, console
        )


@pytest.mark.parametrize(
    ("weights_gb", "device_gb", "share"), [(7.5, 80, 0.3), (7.5, 24, 0.48), (35, 80, 0.55), (7.5, None, 0.3)]
)
def test_the_default_memory_share_grows_to_hold_the_model(weights_gb, device_gb, share):
    notes = []
    assert memory_share(ColocatedVllmConfig.of(settings_of()), weights_gb, device_gb, notes.append) == share
    assert [note.code for note in notes] == ["vllm-memory-raised"] * (share > 0.3)


def test_a_chosen_memory_share_is_kept_or_refused_with_one_that_works():
    assert (
        memory_share(ColocatedVllmConfig.of(settings_of(vllm_gpu_memory_utilization=0.4)), 7.5, 24, pytest.fail)
        == 0.4
    )
    with pytest.raises(InputError, match=r"Set --vllm_gpu_memory_utilization 0\.48"):
        memory_share(ColocatedVllmConfig.of(settings_of(vllm_gpu_memory_utilization=0.25)), 7.5, 24, pytest.fail)
    with pytest.raises(InputError, match="Raise --vllm_tensor_parallel_size"):
        memory_share(ColocatedVllmConfig.of(settings_of()), 76, 80, print)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("No available memory for the cache blocks.", "Raise"),
        ("2.1 GiB KV cache is needed, which is larger than the available KV cache memory (1 GiB).", "Raise"),
        ("Cannot auto-fit max_model_len: not enough GPU memory available to serve even a single token.", "Raise"),
        (
            "Free memory on device cuda:0 (5/24 GiB) on startup is less than desired GPU memory utilization",
            "Lower",
        ),
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", "Lower"),
        ("Unknown dtype", "Check"),
    ],
)
def test_a_failed_start_says_which_way_to_move_the_memory_share(error, advice):
    assert start_up_fix(ValueError(error)).startswith(advice)


def test_a_run_that_falls_back_from_its_servers_says_that_it_is_synchronous(run):
    result = command("train", **run | {"max_steps": 1}, vllm_server_urls="http://127.0.0.1:9", max_staleness=2)
    assert result.status == 0 and "max_staleness has no effect" in result.stderr
    assert settings_of(config=run["output_dir"] / "config.yaml").max_staleness == 0
