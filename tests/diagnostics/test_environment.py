import argparse
import socket

import pytest
from vlm_grpo.tools.diagnostics import environment
from vlm_grpo.tools.diagnostics.ascend import inspect_ascend, npu_unusable
from vlm_grpo.tools.diagnostics.environment import exit_status
from vlm_grpo.tools.diagnostics.rendezvous import check_rendezvous

from tests.support.running import command


def rendezvous(port, node_rank=None):
    options = argparse.Namespace(master_addr="127.0.0.1", master_port=port, node_rank=node_rank, nnodes=2, wait=0)
    report, findings = check_rendezvous(options)
    assert report["ok"] == (exit_status(findings) == 0) and findings[-1].code == "loopback-master"
    return exit_status(findings), findings[0].message


def test_the_rendezvous_check_tells_its_failures_apart():
    with socket.socket() as master:
        master.bind(("127.0.0.1", 0))
        port = master.getsockname()[1]
        assert rendezvous(port) == (1, f"127.0.0.1:{port}: the machine answers, but nothing listens on the port.")
        master.listen()
        assert rendezvous(port)[0] == 0
        assert "cannot listen there" in rendezvous(port, node_rank=0)[1]
    assert "only 0 of 1 other node(s)" in rendezvous(0, node_rank=0)[1]


@pytest.mark.parametrize(
    "words", [["--master_port", "5"], ["--master_addr", "a:1"], ["--master_addr", "a", "--master-port", "70000"]]
)
def test_bad_rendezvous_options_are_refused(words):
    assert command("env", *words).error["code"] == "bad-argument"


@pytest.fixture
def findings_on(monkeypatch):
    """findings_on(python, has_gpu, versions) is what `env` finds, by code. Other packages are new enough."""

    def inspect(python="3.12.1", has_gpu=True, versions=None):
        def probe(package):
            version = (versions or {}).get(package.name, package.minimum)
            return {"version": version, "works": bool(version)}

        cards = [{"name": "H100", "memory_gb": 85.0, "bf16": True}] * has_gpu
        monkeypatch.setattr(environment.platform, "python_version", lambda: python)
        monkeypatch.setattr(environment, "_probe", probe)
        monkeypatch.setattr(environment, "_conflicts", list)
        monkeypatch.setattr(environment, "_devices", lambda: (cards, []))
        report, findings = environment.inspect_environment()
        assert all(len(line.split()) > 1 for line in environment.summary(report).splitlines())
        return {finding.code: finding for finding in findings if finding.code != "low-resources"}

    return inspect


def test_python_3_10_and_torch_2_9_are_too_old(findings_on):
    assert findings_on("3.11.0", versions={"torch": "2.11.0+cu130"}) == {}
    assert "3.11" in findings_on("3.10.13")["python-too-old"].message
    found = findings_on(versions={"torch": "2.9.1"})
    assert {code: one.level for code, one in found.items()} == {
        "version-conflict": "error",
        "slow-torch": "warning",
    }


def test_a_gpu_machine_is_told_what_qwen3_5_needs(findings_on):
    neither = {"flash-linear-attention": None, "causal-conv1d": None}
    note = findings_on(versions=neither)["kernel-fallback"]
    assert note.level == "note" and "Qwen3.5" in note.message
    assert all(name in note.message and name in note.fix for name in neither)
    assert "flash-linear" not in str(findings_on(versions={"causal-conv1d": None})["kernel-fallback"])
    assert findings_on(has_gpu=False, versions=neither) == {}


def test_an_ascend_machine_is_told_what_it_lacks_next(tmp_path, monkeypatch):
    def message(torch_npu=None):
        packages = {"torch": {"version": "2.10.0+cpu"}, "torch-npu": {"version": torch_npu}}
        return npu_unusable(inspect_ascend(tmp_path), packages).message

    for name in ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert inspect_ascend(tmp_path) == {"devices": [], "missing": [], "driver": None, "toolkit": None}
    (tmp_path / "dev").mkdir()
    for name in ("davinci10", "davinci2", "davinci_manager", "devmm_svm"):
        (tmp_path / "dev" / name).touch()
    assert inspect_ascend(tmp_path)["devices"] == ["/dev/davinci2", "/dev/davinci10"] and "hisi_hdc" in message()
    (tmp_path / "dev/hisi_hdc").touch()
    assert "driver" in message()
    (driver := tmp_path / "usr/local/Ascend/driver").mkdir(parents=True)
    (driver / "version.info").write_text("Version=24.1.rc2\nascendhal_version=7.35\n")
    assert inspect_ascend(tmp_path)["driver"] == "24.1.rc2" and "CANN" in message()
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    assert (
        "not installed" in message()
        and "not built for" in message("2.1.0")
        and "no device" in message("2.10.0.post1")
    )
