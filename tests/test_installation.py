import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from vlm_grpo.tools.skill.bundle import bundle_files

from tests.support.running import ROOT, flags, succeed

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {one.name: one for one in map(Requirement, PROJECT["dependencies"])}
EXTRAS = {name: list(map(Requirement, listed)) for name, listed in PROJECT["optional-dependencies"].items()}


def test_no_python_is_promised_that_transformers_or_peft_refuses():
    promised = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}.0" for minor in range(8, 15)))
    for name in ("transformers", "peft"):
        assert list(SpecifierSet(metadata.metadata(name)["Requires-Python"]).filter(promised)) == promised


def test_the_torch_range_has_what_was_tested_and_not_2_9():
    assert list(REQUIRED["torch"].specifier.filter(["2.9.1", "2.11.0", "2.14.1"])) == ["2.11.0", "2.14.1"]


def test_no_extra_names_a_package_whose_build_imports_torch():
    """pip builds in an environment of its own, so the whole install would fail."""
    assert "flash-attn" in EXTRAS
    assert not {"flash-attn", "causal-conv1d"} & {one.name for listed in EXTRAS.values() for one in listed}


def test_the_scripts_make_no_environment_with_an_old_python(tmp_path):
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 13)")
    variables = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    done = subprocess.run([scripts / "quickstart.sh"], capture_output=True, text=True, env=variables)
    assert done.returncode == 3 and "Python 3.11" in done.stderr and not (tmp_path / ".venv").exists()


def test_the_dockerfile_asks_for_declared_extras_and_versions():
    text = (ROOT / "Dockerfile").read_text()
    extras = re.search(r"'\.\[(.*)\]'", text)[1].split(",")
    declared = REQUIRED | {one.name: one for extra in extras for one in EXTRAS[extra]}
    pins = dict(re.findall(r"([\w-]+)==([\d.]+)", text))
    assert "vllm" in pins and all(version in declared[name].specifier for name, version in pins.items())


@pytest.mark.slow
def test_the_files_that_the_dockerfile_copies_make_the_wheel(tmp_path):
    for line in re.findall(r"(?m)^COPY (.*)", (ROOT / "Dockerfile").read_text()):
        *sources, target = line.split()
        for source in sources:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, tmp_path / target)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path], check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    files = set(zipfile.ZipFile(wheel).namelist())
    assert {"vlm_grpo/cli/main.py", "vlm_grpo/tools/skill/files/SKILL.md"} <= files


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git", "skill"])
def test_it_works_when_installed_outside_the_checkout(run, tmp_path, source):
    variables = os.environ | {"PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "PYTHONPATH": ""}

    def call(*words, cwd=tmp_path):
        return subprocess.run(words, check=True, cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True).stdout

    copy = tmp_path / "source/vlm-grpo"
    if source == "skill":
        succeed("skill", "install", copy.parent, "--manual-only")
    else:
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "dist", "__pycache__"))
    if source == "skill":
        target = copy
    elif source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        for words in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm."],
        ):
            call("git", *words, cwd=copy)
        target = f"git+file://{copy}"
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    # The dependencies are borrowed. A path listed like this brings no editable install with it.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    call(
        python,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-compile",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        target,
    )
    shutil.rmtree(copy)
    assert call(python, "-c", "import vlm_grpo; print(vlm_grpo.__file__)").startswith(str(site))
    call(tmp_path / "env/bin/vlm-grpo", "skill", "install", "skills")
    skill = tmp_path / "skills/vlm-grpo"
    files = {str(path.relative_to(skill)): path.read_bytes() for path in skill.rglob("[!.]*") if path.is_file()}
    assert files == bundle_files()
    if source == "wheel":  # the others have the same bytes
        call(skill / "scripts/launch_grpo_jsonl.sh", "--execute", *flags(**run))
        assert (run["output_dir"] / "model.safetensors").exists()
