import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from vlm_grpo.config.components import RewardConfig

from tests.support.rewards import ENDLESS
from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import ROOT, command, succeed

UPSTREAM = ROOT / "tests/fixtures/vlm_r1_rewards.jsonl"


@pytest.fixture
def scored(tmp_path):
    def run(*rows, **values):
        rows = [
            dict(zip(("method", "response", "ground_truth"), r, strict=True)) if isinstance(r, tuple) else r
            for r in rows
        ]
        return command("score", write_jsonl(tmp_path / "replies.jsonl", rows), **values)

    return run


@pytest.mark.slow
def test_score_reproduces_every_vlm_r1_value_without_torch():
    code = "import sys; sys.modules['torch'] = None; from vlm_grpo.cli.main import run; run()"
    done = subprocess.run(
        [sys.executable, "-c", code, "score", UPSTREAM, "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["scores"] == pytest.approx(
        [c["expected"] for c in read_jsonl(UPSTREAM)], abs=1e-6
    )


def test_the_length_reward_depends_on_correctness_and_is_constant_for_very_long_replies(scored):
    cases = [("cat", 0), ("cat", 512), ("cat", 2048), ("dog", 0), ("dog", 2048)]
    rows = [{"method": "length", "response": r, "ground_truth": "cat", "response_length": n} for r, n in cases]
    assert scored(*rows).json["scores"] == pytest.approx([1, 0.75, 0.5, -0.5, 0])


def test_converting_boxes_between_frames_needs_the_image_size(scored):
    reply = {"method": "iou", "response": "<answer>[0, 0, 500, 500]</answer>", "ground_truth": [0, 0, 320, 240]}
    assert scored(reply | {"image_size": [640, 480]}, reply_box_frame="norm1000").json["scores"] == [1]
    assert scored(reply, reply_box_frame="norm1000").error["code"] == "bad-row"


def test_an_unusable_label_earns_nothing_and_is_reported(scored):
    result = scored(("mcq", "it's", "it's"))
    assert (result.json["scores"], result.codes()) == ([0], ["label-unusable"])


@pytest.mark.parametrize("method", ["mqc", "code.py:main"])
def test_a_row_names_only_built_in_methods(scored, method):
    error = scored(("mcq", "A", "A"), (method, "A", "A")).error
    assert (error["code"], error["line"]) == ("reward-unknown", 2)


@pytest.mark.slow
def test_a_hung_verifier_is_killed_off_the_main_thread_too(scored):
    results = []
    rows = [("math", ENDLESS, "4"), ("math", r"\frac{8}{2}", "4"), ("math", "5", "4")]
    thread = threading.Thread(target=lambda: results.append(scored(*rows, reward_timeout=1)))
    thread.start()
    thread.join()
    assert [results[0].json[key] for key in ("scores", "timeouts", "errors")] == [[0, 1, 0], 1, 0]


EASYR1_FILES = {
    "batch": """
REWARD_NAME = "mine"
def compute_score(reward_inputs, bonus):
    assert all(one.keys() == {"response", "response_length", "ground_truth"} for one in reward_inputs)
    right = [one["response"] == one["ground_truth"] for one in reward_inputs]
    return [{"overall": r + bonus, "size": one["response_length"]} for r, one in zip(right, reward_inputs)]
""",
    "sequential": """
REWARD_TYPE = "sequential"
def compute_score(one, bonus):
    return {"overall": (one["response"] == one["ground_truth"]) + bonus, "size": one["response_length"]}
""",
}


@pytest.mark.parametrize("kind", EASYR1_FILES)
@pytest.mark.slow
def test_easyr1_reward_files_run_unchanged(scored, run, tmp_path, kind):
    (tmp_path / "mine.py").write_text(EASYR1_FILES[kind])
    values = {"reward_funcs": f"{tmp_path}/mine.py:compute_score", "reward_function_kwargs": {"bonus": 0.5}}
    result = scored((None, "a b", "a b"), (None, "c", "d"), **values).json
    assert result["scores"] == [1.5, 0.5] and result["parts"][0]["compute_score/size"] == 2
    assert scored((None, "a", "a"), **values | {"reward_function_kwargs": {"bonsu": 1}}).status == 2
    succeed("train", **run | values)
    metrics = read_jsonl(run["output_dir"] / "metrics.jsonl")[0]
    assert metrics["rewards/compute_score/size"] == metrics["completion_length"]


def test_debug_mode_logs_each_rows_own_question(scored, tmp_path, monkeypatch):
    monkeypatch.setenv("DEBUG_MODE", "true")
    assert scored((None, "a", "a")).error["code"] == "setting-missing"
    monkeypatch.setenv("LOG_PATH", str(tmp_path / "logs/debug.txt"))
    rows = [{"response": f"r{n}\x1b[2J\n-----", "ground_truth": "a", "problem": f"q{n}"} for n in (1, 2)]
    scored(*rows, reward_funcs=["accuracy", "format", "length", "repetition"])
    names = ["debug.txt", "debug.txt_cosine.txt", "debug.txt_repetition.txt", "debug_format.txt"]
    assert sorted(path.name for path in (tmp_path / "logs").iterdir()) == names
    log = (tmp_path / "logs/debug.txt").read_text()
    assert "problem: q2\nContent: r2\\x1b[2J\n    -----\nSolution: a" in log


@pytest.fixture
def judge(monkeypatch):
    """A mock judge on the loopback interface. Each request's candidate answer selects how the mock behaves."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(body["messages"][1]["content"])
            seen.append((self.path, self.headers["Authorization"], body, case["candidate"]))
            is_first_try = [entry[3] for entry in seen].count(case["candidate"]) == 1
            if case["candidate"] == "slow":
                time.sleep(1)
                return
            status = {"flaky": 503 if is_first_try else 200, "denied": 401}.get(case["candidate"], 200)
            text = {"dog": "0.0", "rambling": "10 out of 10"}.get(case["candidate"], "1.0")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OPENAI_API_BASE", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield seen
        server.shutdown()


def test_the_judge_retries_and_its_failures_are_not_wrong_answers(scored, judge):
    replies = ["<answer>kitten</answer>", "kitten", "dog", "flaky", "slow", "rambling", ""]
    result = scored(*[("llm", reply, "cat") for reply in replies], judge_timeout=0.3, judge_retries=1)
    assert result.json["scores"][:4] == [1, 1, 0, 1] and (result.json["timeouts"], result.json["errors"]) == (1, 1)
    path, key, body, _ = judge[0]
    assert (path, key, body["temperature"], body["max_tokens"]) == (
        "/v1/chat/completions",
        "Bearer sk-secret",
        0,
        16,
    )
    assert [entry[3] for entry in judge].count("kitten") == 1


def test_a_reply_on_which_the_judge_failed_gets_its_groups_mean(judge):
    from contextlib import closing

    from vlm_grpo.data.example import Example, Origin
    from vlm_grpo.rewards.scorer import Attempt, Scorer

    from tests.support.running import settings_of

    example = Example((), "?", "cat", Origin("rows", 1))
    with closing(Scorer(RewardConfig.of(settings_of(reward_funcs="llm")))) as scorer:
        scores = scorer.score([Attempt(example, text) for text in ("kitten", "dog", "denied")])
    assert [score.total for score in scores] == [1, 0, 0.5]
    assert [score.unscored for score in scores] == [False, False, True]


def test_a_judge_that_always_fails_stops_everything_without_showing_the_key(scored, judge):
    result = scored(("llm", "denied", "cat"))
    assert (result.status, result.error["code"], len(judge)) == (1, "judge-failed", 1)
    assert "401" in result.stderr and "sk-secret" not in result.stderr


def test_the_judge_has_no_default_endpoint(tmp_path, monkeypatch):
    for name in ("OPENAI_API_BASE", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    rows = write_jsonl(tmp_path / "r.jsonl", [row()] * 9)
    assert (
        command("check", "--data_only", data_file_paths=rows, reward_method="llm").error["code"] == "judge-missing"
    )
