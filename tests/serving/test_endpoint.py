import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from vlm_grpo.core.findings import InputError, RunError
from vlm_grpo.data.example import Example, Media, Message, Origin
from vlm_grpo.tools.export.usage import Usage
from vlm_grpo.tools.serving.endpoint import Endpoint, Reply

from tests.support.loopback_server import chat, serving
from tests.support.rows import picture


def example(*parts):
    return Example((Message("user", parts or ("Why?",)),), "", "", Origin("rows.jsonl", 7))


def sent_image(call):
    url = call.json["messages"][0]["content"][0]["image_url"]["url"]
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("vlm_grpo.core.retries.FIRST_PAUSE_SECONDS", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_an_image_arrives_pixel_for_pixel(tmp_path, ending):
    path = picture(tmp_path / "a.jpg")
    with serving(chat("a cat", finish_reason="length")) as (url, calls):
        replies = Endpoint(url + ending).reply(example(Media(str(path)), "What?"), max_tokens=3)
    assert replies == [Reply("a cat", finished=False)]
    assert [call.path for call in calls] == ["/v1/models", "/v1/chat/completions"]
    assert sent_image(calls[1]).tobytes() == Image.open(path).tobytes()
    assert calls[1].json.items() >= {"model": "tiny", "temperature": 0, "max_tokens": 3}.items()


def test_the_usage_of_the_model_is_followed(tmp_path):
    usage = Usage(max_pixels=768, resize_first=True, reply_prefill="<think>", chat_template_kwargs={"a": 1})
    with serving(chat("so</think>")) as (url, calls):
        (reply,) = Endpoint(url, "m", usage=usage).reply(example(Media(str(picture(tmp_path / "a.png"))), "?"))
    assert reply.text == "<think>so</think>"
    assert sent_image(calls[0]).size == (32, 24) and calls[0].json["chat_template_kwargs"] == {"a": 1}


@pytest.mark.parametrize(("content", "stop_reason"), [("<answer>3", 7), ("<answer>3</answer>", None)])
def test_a_closing_tag_that_stopped_the_server_is_put_back(content, stop_reason):
    choice = {"message": {"content": content}, "finish_reason": "stop", "stop_reason": stop_reason}
    with serving(lambda _call: (200, {"choices": [choice]})) as (url, _):
        replies = Endpoint(url, "m", usage=Usage(reply_endings={7: "</answer>"})).reply(example())
    assert replies == [Reply("<answer>3</answer>", finished=True)]


def test_a_server_that_ignores_n_is_asked_again_with_other_seeds():
    with serving(chat("x")) as (url, calls):
        assert len(Endpoint(url, "m").reply(example(), count=3, temperature=1, seed=5)) == 3
        assert [(call.json["n"], call.json["seed"]) for call in calls] == [(3, 5), (2, 6), (1, 7)]
        assert len(Endpoint(url, "m").reply(example(), count=3)) == 3 and len(calls) == 4


def test_threads_look_the_model_up_once():
    with serving(chat("x")) as (url, calls), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Endpoint(url).reply, [example()] * 8)) == [[Reply("x", True)]] * 8
    assert sum(call.path == "/v1/models" for call in calls) == 1


def test_a_busy_server_is_retried_and_then_reported():
    statuses = [503, 429]
    with serving(lambda call: (statuses.pop(), {}) if statuses else chat("x")(call)) as (url, _):
        assert Endpoint(url, "m").reply(example())[0].text == "x"
    with serving(lambda call: (500, "down")) as (url, calls), pytest.raises(RunError, match=r"status 500.*down"):
        Endpoint(url, "m", retries=2).reply(example())
    assert len(calls) == 3


def test_a_refusal_names_the_row_and_never_the_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    with (
        serving(lambda call: (401, f"bad {call.headers['authorization']}")) as (url, calls),
        pytest.raises(InputError, match=r"rows\.jsonl:7.*bad Bearer \*\*\*"),
    ):
        Endpoint(url, "m").reply(example())
    assert [call.headers["authorization"] for call in calls] == ["Bearer sk-made-up"]


@pytest.mark.parametrize("value", ["hello", {"choices": []}, {"choices": [{"message": {"content": [1]}}]}])
def test_a_response_that_is_not_a_chat_completion_is_an_error(value):
    with serving(lambda call: (200, value)) as (url, _), pytest.raises(RunError, match="chat completion"):
        Endpoint(url, "m").reply(example())


def test_one_of_several_models_must_be_named():
    with serving(chat("x", models=("a", "b"))) as (url, _), pytest.raises(InputError, match="'a', 'b'"):
        Endpoint(url).reply(example())


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://127.0.0.1", "http://me:word@127.0.0.1", "http://[", ""])
def test_a_bad_url_is_refused_without_printing_it(url):
    with pytest.raises(InputError) as refusal:
        Endpoint(url)
    assert "word@" not in str(refusal.value)
