import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.running import ROOT, flags


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(run, tmp_path, source):
    def call(*words, cwd=tmp_path):
        return subprocess.run(words, check=True, cwd=cwd, stdout=subprocess.PIPE, text=True).stdout

    copy = tmp_path / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "dist", "__pycache__"))
    if source == "wheel":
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
    call(python, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(copy)
    assert call(python, "-c", "import vlm_grpo; print(vlm_grpo.__file__)").startswith(str(site))
    call(tmp_path / "env/bin/vlm-grpo", "train", *flags(**run))
    assert (run["output_dir"] / "model.safetensors").exists()
