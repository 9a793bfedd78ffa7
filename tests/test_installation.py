import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from vlm_grpo.skill.bundle import bundle_files

from tests.support.running import ROOT, flags, succeed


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
