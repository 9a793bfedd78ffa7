import re
import shutil
from pathlib import Path

import pytest
from vlm_grpo.core.findings import InputError

from tests.config.test_xtuner_config import CONFIG as XTUNER_JOB
from tests.skill.documented import SHORT, follow
from tests.skill.pages import PAGES
from tests.skill_evals.task import MODEL, inside
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import ROOT, succeed
from tests.support.tiny_models import with_spaces

# A folder of the same name stands in for a model on the Hub.
MODELS = {MODEL: "qwen2_5_vl", "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3", "models/llava": "llava"}


def _write_xtuner_job():
    text = XTUNER_JOB.replace('os.environ["MODEL_PATH"]', repr(MODEL))
    Path("job.py").write_text(text.replace("optimizer_steps=2", "optimizer_steps=1"))  # SHORT has one prompt
    Path("media").mkdir()
    for name in "abc":
        chat = [{"role": "user", "content": f"What is 1 + {name}?"}]
        rows = [{"prompt": chat, "data_source": "sums", "reward_model": {"ground_truth": "2"}}]
        write_jsonl(Path(f"{name}.jsonl"), rows * 2)


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """The files that the pages take for granted."""
    with inside(tmp_path_factory.mktemp("project")):
        for name, model_type in MODELS.items():
            Path(name).parent.mkdir()
            with_spaces(tiny(model_type), name)
        Path("images").mkdir()
        for name, numbers in {"train.jsonl": range(16), "val.jsonl": range(16, 18)}.items():
            pictures = [picture(Path(f"images/{n}.png"), n).absolute() for n in numbers]
            write_jsonl(Path(name), [row("<image>Where is it?", "[4, 4, 20, 20]", image=str(p)) for p in pictures])
        for number, folder in enumerate(["train/bag", "train/shoe"] * 4 + ["val/bag", "val/shoe"]):
            Path("photos", folder).mkdir(parents=True, exist_ok=True)
            picture(Path(f"photos/{folder}/{number}.png"), number)
        write_jsonl(Path("replies.jsonl"), [{"method": "mcq", "response": "B", "ground_truth": "B"}])
        _write_xtuner_job()
        page = (ROOT / "sub-skills/training-workflows/SKILL.md").read_text()
        Path("run.yaml").write_text(re.search(r"```yaml\n(.*?) *```", page, re.S)[1])
        succeed("train", "--config", "run.yaml", *SHORT, "--use_cpu")
        succeed("checkpoint", "export", "runs/first", output_dir="exports/first")
        return Path.cwd()


@pytest.fixture
def in_project(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project", symlinks=True))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_can_be_followed(page, in_project):
    done = [outcome for _, outcome in follow(page) if outcome != "named"]
    assert len(done) >= page.read_text().count("```sh")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```sh\nmake train\n```", AssertionError),
        ("```sh\nvlm-grpo config --num_generatons 4\n```", AssertionError),
        ("```sh\ntorchrun --nproc_per_node 8 -m vlm_grpo.train --no_such_flag 1\n```", InputError),
        ("Run `vlm-grpo diagnose runs/absent`.", AssertionError),
        ("`vlm-grpo multinode --slurm`", AssertionError),
        ("`pip install '.[absent]'`", AssertionError),
        ("```python\nfrom vlm_grpo.api import absent\n```", ImportError),
    ],
)
def test_a_rotten_page_fails(text, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        follow(page)
