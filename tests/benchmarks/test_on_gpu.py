"""on_gpu.sh on a machine without a GPU, TRL, or the large packages that its wheels leave out."""

import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pip
import pytest

from tests.benchmarks import on_gpu
from tests.support.network import isolated
from tests.support.running import PROGRAM, ROOT, flags

SCRIPT = ROOT / "tests/benchmarks/on_gpu.sh"


@pytest.fixture
def bare(tmp_path):
    """The variables under which no Python process can import those packages, or finds them installed."""
    (folder := tmp_path / "site").mkdir()
    absent = [*on_gpu.LEFT_OUT, "trl"]
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    path = os.pathsep.join([str(folder), str(ROOT / "runtime")])
    return os.environ | {"PYTHONPATH": path, "PYTHON": sys.executable, "OUT": str(tmp_path / "out")}


def test_the_wheels_leave_out_the_large_packages_and_what_the_machine_has():
    names = set(map(on_gpu.name_of, on_gpu.requirements()))
    assert {"transformers", "peft", "accelerate", "pydantic"} <= names
    assert not names & {"pyarrow", "datasets", "av", "tensordict", "torch", "torchvision", "numpy", "pillow"}


@pytest.mark.slow
def test_training_on_jsonl_needs_none_of_the_large_packages(run, bare):
    """With the default rewards, LoRA and a checkpoint."""
    assert subprocess.run([sys.executable, "-c", "import pyarrow"], env=bare, capture_output=True).returncode
    words = flags(**run | {"reward_funcs": None, "use_peft": True, "save_steps": 1})
    done = subprocess.run([*PROGRAM, "train", *words], env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (run["output_dir"] / "model.safetensors").exists()


@pytest.mark.slow
def test_the_script_collects_the_gpu_tests_and_times_our_plain_path(bare):
    words = isolated([SCRIPT, "--cpu", "--without_wheels", "--steps=2", "--seconds=900"])
    done = subprocess.run(words, env=bare | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = Path(bare["OUT"]).iterdir()
    result = json.loads(path.read_text())
    assert result["ok"] and result["tests"]["skipped"] == result["tests"]["tests"] > 0
    benchmark = result["benchmark"]
    assert "--share_prompt false" in benchmark["baseline"] and "TRL is not installed" in done.stdout
    assert len(benchmark["plain"]["seconds"]) == 2 and benchmark["speedup_over_plain"] > 0
    assert benchmark["work"]["prompt_lengths"] > 4


@pytest.mark.slow
def test_a_stage_that_fails_or_hangs_is_recorded_and_the_next_still_runs(tmp_path):
    stages = on_gpu.Stages(60 + on_gpu.CLOSING_SECONDS, tmp_path, tmp_path / "result.json")
    stages.run("first", "-c", "raise SystemExit('no kernel image')")
    child = "import subprocess; sleep = subprocess.Popen(['sleep', '600']); print(sleep.pid); sleep.wait()"
    pid = int(stages.run("second", "-c", child, share_of_time=0.05))
    assert stages.run("third", "-c", "print(3)") == "3\n"
    recorded = json.loads(stages.path.read_text())["stages"]
    assert [stage["outcome"] for stage in recorded.values()] == ["failed", "out of time", "passed"]
    assert recorded["first"]["log"] == ["no kernel image"] and recorded["second"]["seconds"] < 30
    time.sleep(0.5)
    state = Path(f"/proc/{pid}/stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


@pytest.mark.slow
def test_wheels_are_installed_beside_the_environment_and_no_gpu_is_status_3(tmp_path):
    """The wheels are pip and a stand-in for torch, which must come before the installed one."""
    (wheels := tmp_path / "wheels").mkdir()
    torch = "from types import SimpleNamespace as S\n__version__, version = 'carried', S(cuda=None)\n"
    packages = {"torch": {"torch.py": torch + "cuda = S(is_available=lambda: False)"}}
    source = Path(pip.__path__[0])
    files = [path for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    packages["pip"] = {f"pip/{path.relative_to(source)}": path.read_bytes() for path in files}
    for name, contents in packages.items():
        described = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.11\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(wheels / f"{name}-2.11-py3-none-any.whl", "w") as wheel:
            for path, content in (
                contents | {f"{name}-2.11.dist-info/{k}": v for k, v in described.items()}
            ).items():
                wheel.writestr(path, content)
    stages = on_gpu.Stages(300, tmp_path, tmp_path / "result.json")
    assert on_gpu.run_stages(stages, SimpleNamespace(wheels=wheels, cpu=False), []) == 3
    assert stages.result["machine"]["torch"] == "carried" and (tmp_path / "packages/torch.py").exists()
    assert not stages.result["ok"] and list(stages.result["stages"]) == ["install", "machine"]
