import json
import os
import shlex
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from vlm_grpo.tools.diagnostics.environment import PACKAGES

from tests.support.network import isolated
from tests.support.running import ROOT, flags

WITH_RUNTIME = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def launch(cwd, *words):
    script = ROOT / "scripts/launch_grpo_jsonl.sh"
    return subprocess.run([script, *words], capture_output=True, text=True, cwd=cwd, env=WITH_RUNTIME)


def test_every_script_is_executable():
    assert all(os.access(path, os.X_OK) for path in (ROOT / "scripts").iterdir())


@pytest.mark.slow
def test_the_launcher_prints_a_quoted_command_and_runs_nothing(run, tmp_path):
    words = flags(**run | {"question_template": "{Question} it's $(touch ran) `x`"})
    done = launch(tmp_path, *words)
    assert done.returncode == 0 and shlex.split(done.stdout) == ["vlm-grpo", "train", *words]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_launcher_prints_no_command_for_bad_input(run, tmp_path):
    done = launch(tmp_path, *flags(**run, image_folders="nowhere"))
    assert (done.returncode, done.stdout) == (2, "") and "rows.jsonl:2" in done.stderr


@pytest.mark.slow
def test_the_launcher_trains_with_execute(run, tmp_path):
    assert launch(tmp_path, "--execute", *flags(**run)).returncode == 0
    assert (run["output_dir"] / "model.safetensors").exists()


def env_check(*python):
    done = subprocess.run([*python, ROOT / "scripts/env_check.py", "--json"], capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def test_env_check_on_a_bare_python_with_a_flash_attn_built_for_another_torch(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for name, version in {"flash_attn": "2.7.4", "transformers": "4.49.0"}.items():
        (site / f"{name}-{version}.dist-info").mkdir()
        (site / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (site / "flash_attn.py").write_text("raise ImportError('flash_attn_2_cuda.so: undefined symbol: _ZN3c10')")
    status, report = env_check(tmp_path / "bin/python")
    found = {finding["code"]: finding for finding in report["findings"]}
    assert (status, report["ok"]) == (3, False) and report["resources"]["memory_gb"] > 0
    assert "pip install 'torch>=" in found["dependency-missing"]["fix"]
    assert "transformers>=5" in found["version-conflict"]["fix"]
    assert "another torch" in found["dependency-broken"]["message"]


@pytest.mark.slow
def test_env_check_passes_here():
    status, report = env_check(*isolated([sys.executable]))
    assert all(report["packages"][name]["works"] for name in ("deepspeed", "ray", "gymnasium"))
    assert status == 0 and all(report["packages"][p.name]["works"] for p in PACKAGES if p.required)


def test_env_check_requires_the_dependencies_in_pyproject():
    declared = set(
        map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    )
    assert {Requirement(package.requirement) for package in PACKAGES if package.required} == declared


def test_env_check_matches_the_extras_in_pyproject():
    project = (ROOT / "pyproject.toml").read_text()
    extras = [p for p in PACKAGES if p.name in ("deepspeed", "ray", "vllm", "gymnasium", "flash-linear-attention")]
    assert len(extras) == 5 and all(f'"{package.requirement}"' in project for package in extras)
