import argparse
import socket

import pytest
from vlm_grpo.diagnostics.ascend import inspect_ascend, npu_unusable
from vlm_grpo.diagnostics.environment import exit_status
from vlm_grpo.diagnostics.rendezvous import check_rendezvous

from tests.support.running import command


def meet(port, node_rank=None):
    options = argparse.Namespace(master_addr="127.0.0.1", master_port=port, node_rank=node_rank, nnodes=2, wait=0)
    report, findings = check_rendezvous(options)
    assert report["ok"] == (exit_status(findings) == 0) and findings[-1].code == "loopback-master"
    return exit_status(findings), findings[0].message


def test_the_rendezvous_check_tells_its_failures_apart():
    with socket.socket() as master:
        master.bind(("127.0.0.1", 0))
        port = master.getsockname()[1]
        assert meet(port) == (1, f"127.0.0.1:{port}: the machine answers, but nothing listens on the port.")
        master.listen()
        assert meet(port)[0] == 0
        assert "cannot listen there" in meet(port, node_rank=0)[1]
    assert "only 0 of 1 other node(s)" in meet(0, node_rank=0)[1]


@pytest.mark.parametrize(
    "words", [["--master_port", "5"], ["--master_addr", "a:1"], ["--master_addr", "a", "--master-port", "70000"]]
)
def test_bad_rendezvous_options_are_refused(words):
    assert command("env", *words).error["code"] == "bad-argument"


def test_an_ascend_machine_is_told_what_it_lacks_next(tmp_path, monkeypatch):
    def lack(bridge=None):
        packages = {"torch": {"version": "2.10.0+cpu"}, "torch-npu": {"version": bridge}}
        return npu_unusable(inspect_ascend(tmp_path), packages).message

    for name in ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert inspect_ascend(tmp_path) == {"devices": [], "missing": [], "driver": None, "toolkit": None}
    (tmp_path / "dev").mkdir()
    for name in ("davinci10", "davinci2", "davinci_manager", "devmm_svm"):
        (tmp_path / "dev" / name).touch()
    assert inspect_ascend(tmp_path)["devices"] == ["/dev/davinci2", "/dev/davinci10"] and "hisi_hdc" in lack()
    (tmp_path / "dev/hisi_hdc").touch()
    assert "driver" in lack()
    (driver := tmp_path / "usr/local/Ascend/driver").mkdir(parents=True)
    (driver / "version.info").write_text("Version=24.1.rc2\nascendhal_version=7.35\n")
    assert inspect_ascend(tmp_path)["driver"] == "24.1.rc2" and "CANN" in lack()
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    assert "not installed" in lack() and "not built for" in lack("2.1.0") and "no device" in lack("2.10.0.post1")
