import json
import threading

import httpx
import pytest
from vlm_grpo.generation.vllm import transfer as transfer_module
from vlm_grpo.generation.vllm.pool import GENERATE
from vlm_grpo.generation.vllm.transfer import Transfer
from vlm_grpo.generation.vllm.weights import Weights

from tests.support.episodes import GAMES
from tests.support.loopback_server import serving
from tests.support.rows import video, write_jsonl
from tests.support.running import command, metrics_of, succeed
from tests.support.vllm import IMAGES, KEY, free_port

ROUTER_KEY = "key-of-the-router"


@pytest.fixture
def run(run, servers):
    return run | IMAGES | {"rollout": "vllm_server", "vllm_server_urls": [server.url for server in servers[:2]]}


def test_two_servers_train_while_the_gateway_answers(run, servers, intercept, assert_no_gap):
    port, requests_by_url, seen = free_port(), {}, {}
    gateway = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "return_token_ids": True}

    def watch(url, path, options):
        if path == "/get_world_size":
            seen.setdefault("early", [gateway.get(route).status_code for route in ("/livez", "/readyz")])
        if path == GENERATE:
            requests_by_url.setdefault(url, []).append(options["json"])
            if seen.setdefault("asker", options) is options:
                seen["chat"] = gateway.post("/v1/chat/completions", json=chat).json()
                seen["stream"] = gateway.post("/v1/chat/completions", json=chat | {"stream": True}).text

    intercept(watch)
    result = succeed("train", **run, vllm_gateway_port=port)

    assert_no_gap(run)
    assert [len(requests_by_url[server.url]) for server in servers[:2]] == [9, 9]
    assert all(body["sampling_params"]["n"] == 3 for bodies in requests_by_url.values() for body in bodies)
    assert seen["early"] == [200, 503]
    assert seen["chat"]["choices"][0]["token_ids"] and seen["stream"].rstrip().endswith("data: [DONE]")
    written = [
        path.read_text() for path in run["output_dir"].rglob("*") if path.suffix in (".yaml", ".json", ".log")
    ]
    assert KEY not in "".join([*written, result.stderr, json.dumps(result.json)])


def test_a_server_that_keeps_old_weights_stops_the_run(run, monkeypatch):
    send = Transfer.send

    def send_only_the_first(transfer, stream, layout, label):
        return send(transfer, stream, layout, label) if label.startswith("0-") else list(stream)

    monkeypatch.setattr(Transfer, "send", send_only_the_first)
    by_checksum = command("train", **run)
    by_version = command("train", **run, vllm_checksum_steps=0, overwrite_output_dir=True)

    for result, evidence in ((by_checksum, "checksums differ"), (by_version, "a reply came from version 0-")):
        assert (result.status, result.error["code"]) == (1, "stale-weights")
        assert evidence in result.error["message"]
    assert len(metrics_of(run)) == 1


def test_weights_are_gathered_once_for_all_servers_and_hashed_only_at_first(
    run, monkeypatch, intercept, assert_no_gap
):
    streams, checksums, stream, send = [], [], Weights.stream, Transfer.send
    both_are_sending = threading.Barrier(2, timeout=120)

    def counted(weights, *arguments):
        streams.append(weights.version)
        return stream(weights, *arguments)

    def send_with_the_other(*arguments):
        both_are_sending.wait()
        send(*arguments)

    monkeypatch.setattr(Weights, "stream", counted)
    monkeypatch.setattr(Transfer, "send", send_with_the_other)
    monkeypatch.setattr(transfer_module, "BUCKET_BYTES", 10_000)  # many tensors then span two buckets
    intercept(lambda _, path, __: checksums.append(streams[-1]) if path == "/weight_checker" else None)
    succeed("train", **run)

    assert_no_gap(run)
    assert [version for version in streams if version] == [1, 2]
    assert set(checksums) == {0}


@pytest.mark.parametrize("disturbs", [False, True], ids=["kept", "disturbed"])
def test_lora_sends_only_the_adapted_weights_if_the_others_stay(run, monkeypatch, assert_no_gap, disturbs):
    sent, send = {}, Transfer.send

    def recorded(transfer, stream, layout, label):
        sent[label[0]] = {one.name.split(".")[-2] for one in layout}
        if disturbs and len(sent[label[0]]) == 1:
            transfer._server.post("/weight_checker", {"action": "reset"})
        send(transfer, stream, layout, label)

    monkeypatch.setattr(Transfer, "send", recorded)
    result = succeed("train", **run | {"learning_rate": 1e-2}, use_peft=True, lora_target_modules="q_proj")

    assert_no_gap(run)
    assert ("vllm-full-sync" in result.codes("note")) == disturbs
    assert all("embed_tokens" in sent[version] if disturbs else sent[version] == {"q_proj"} for version in "12")


def test_a_server_that_stops_loading_in_the_middle_of_a_run_is_caught(run, monkeypatch):
    send, kept = Transfer.send, {}

    def send_the_second_again(transfer, stream, layout, label):
        tensors = list(stream)
        send(transfer, iter(kept.setdefault(min(label[0], "1"), tensors)), layout, label)

    monkeypatch.setattr(Transfer, "send", send_the_second_again)
    result = command("train", **run)

    assert (result.status, result.error["code"], len(metrics_of(run))) == (1, "stale-weights", 2)


def test_caches_that_are_not_reset_raise_a_warning(run, intercept):
    intercept(lambda _, path, __: path.startswith("/reset_") and httpx.Response(200, json={"success": True}))
    result = succeed("train", **run | {"max_steps": 2, "vllm_server_urls": run["vllm_server_urls"][0]})

    assert [row["sampler_gap"] > 1e-3 for row in metrics_of(run)] == [False, True]
    assert "sampler-gap" in result.codes("warning")


def test_two_sharded_ranks_run_episodes_on_the_servers(run, train_on_two_ranks, assert_no_gap):
    train_on_two_ranks(run | {"env": f"{GAMES}:Gallery", "max_turns": 3, "prompts_per_step": 3, "max_steps": 2})
    assert_no_gap(run, steps=2)


def test_mistakes_in_setting_up_are_named(run, monkeypatch, tiny, tmp_path):
    run["vllm_server_urls"] = run["vllm_server_urls"][0]
    other_images = command("train", **run | {"max_pixels": 32 * 32})
    assert other_images.error["code"] == "vllm-prompt-mismatch" and other_images.error["line"]
    assert '"longest_edge": 1024' in other_images.error["fix"]

    video(tmp_path / "clip.mp4", 4)
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": "<video>?", "videos": ["clip.mp4"], "answer": "x"}] * 6
    )
    assert command("train", **run | {"data_file_paths": rows}).error["code"] == "media-unsupported"

    other_model = command("train", **run | {"model_name_or_path": tiny("qwen2_5_vl")})
    assert other_model.error["code"] == "vllm-sync-failed"

    monkeypatch.setenv("VLLM_API_KEY", "not-the-key")
    other_key = command("train", **run)
    assert (other_key.status, other_key.error["code"]) == (2, "vllm-refused")
    assert "VLLM_API_KEY" in other_key.error["fix"] and "not-the-key" not in other_key.stderr


def test_a_server_is_killed_mid_step_and_the_step_completes(run, servers, intercept, assert_no_gap):
    victim, asked = servers[1], []

    def kill_in_the_second_step(url, path, options):
        if (url, path) == (victim.url, GENERATE):
            asked.append(options)
            if len(asked) > 4 and asked[4] is options:  # the victim already has one request of this step
                victim.kill()

    intercept(kill_in_the_second_step)
    result = succeed("train", **run)

    assert_no_gap(run)
    (warning,) = [finding for finding in result.json["findings"] if finding["code"] == "vllm-server-dropped"]
    assert victim.url in warning["message"] and len(asked) > 4


def test_servers_are_registered_with_the_router_and_removed_on_death_or_exit(
    run, servers, monkeypatch, assert_no_gap
):
    monkeypatch.setenv("VLM_GRPO_ROUTER_KEY", ROUTER_KEY)
    survivor, victim, workers, generated = servers[0], servers[2], {}, []

    def route(call):
        if call.headers["authorization"] != f"Bearer {ROUTER_KEY}":
            return 401, {}
        if call.path == "/admin/rollout_workers":
            workers[call.json["url"]] = call.json["rank"]
        elif call.path == "/admin/rollout_workers/remove":
            del workers[call.json["url"]]
        else:
            generated.append(call)
            if len(generated) > 6 and generated[6] is call:
                victim.kill()
            try:  # the router prefers the victim, until the victim is removed
                url = max(workers.copy(), key=lambda url: url == victim.url) + call.path
                reply = httpx.post(url, json=call.json, headers={"Authorization": f"Bearer {KEY}"}, timeout=300)
            except httpx.HTTPError:
                return 502, {}
            return reply.status_code, reply.json()
        return 200, {}

    with serving(route) as (router, calls):
        succeed("train", **run | {"vllm_server_urls": [survivor.url, victim.url]}, vllm_router_url=router)

    assert_no_gap(run)
    assert [call.json for call in calls[:2]] == [
        {"rank": rank, "url": server.url, "is_active": True} for rank, server in enumerate((survivor, victim))
    ]
    assert [call.json["url"] for call in calls if call.path.endswith("/remove")] == [victim.url, survivor.url]
    assert len({call.headers["x-session-uid"] for call in generated}) == 6
