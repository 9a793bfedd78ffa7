import json
import shlex
import shutil
import subprocess
import venv

import pytest
import skills_ref
import yaml
from vlm_grpo.cli import skill as skill_command
from vlm_grpo.tools.skill.bundle import bundle_files

from tests.skill.pages import absent_files, dead_links
from tests.support.exports import contents
from tests.support.running import ROOT, command, succeed


def install(folder, *options):
    return succeed("skill", "install", folder, *options).json


def skills_in(folder):
    return [page.parent for page in folder.rglob("SKILL.md")]


def front_matter(skill):
    return yaml.safe_load((skill / "SKILL.md").read_text().split("---\n")[1])


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skills") / "it's here"
    install(folder)
    return folder / "vlm-grpo"


@pytest.fixture
def small(monkeypatch, tmp_path):
    """A bundle of a few files, installed. Changing the dict makes a new version."""
    files = {"SKILL.md": b"root", "references/a.md": b"a", "old/b.md": b"b", "scripts/run.sh": b"#!/bin/sh"}
    monkeypatch.setattr(skill_command, "bundle_files", lambda manual_only: files)
    install(tmp_path)
    return files, tmp_path / "vlm-grpo"


def test_all_ten_skills_meet_the_specification(installed):
    skills = skills_in(installed)
    assert len(skills) == 10 and [error for skill in skills for error in skills_ref.validate(skill)] == []
    for front in map(front_matter, skills):
        assert (front["license"], front["metadata"]) == ("Apache-2.0", {"disco-role": "operating"})


def test_no_installed_page_links_to_or_names_what_is_not_there(installed):
    assert dead_links(installed) + absent_files(installed) == []


def test_without_the_runtime_every_script_says_how_to_install_it(installed, tmp_path):
    venv.create(tmp_path, symlinks=True)
    tools = tmp_path / "bin"
    for tool in ("bash", "dirname", "realpath"):
        (tools / tool).symlink_to(shutil.which(tool))
    self_sufficient = {"_common.sh", "env_check.py", "quickstart.sh"}
    scripts = [path for path in (installed / "scripts").iterdir() if path.name not in self_sufficient]
    assert len(scripts) > 10
    for script in scripts:
        done = subprocess.run([script], cwd=tmp_path, env={"PATH": str(tools)}, capture_output=True, text=True)
        assert (done.returncode, shlex.split(done.stderr)[-3:]) == (3, ["pip", "install", str(installed)]), script
    check = [installed / "scripts/env_check.py", "--json"]
    done = subprocess.run(check, cwd=tmp_path, env={"PATH": str(tools)}, capture_output=True)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["code"]) == (3, "dependency-missing")


def test_manual_only_adds_one_key_to_each_skill_and_can_be_taken_back(installed, tmp_path):
    install(tmp_path, "--manual-only")
    for skill in skills_in(installed):
        manual = tmp_path / skill.relative_to(installed.parent)
        assert front_matter(manual) == front_matter(skill) | {"disable-model-invocation": True}
    assert len(install(tmp_path)["written"]) == 10
    assert (tmp_path / "vlm-grpo/SKILL.md").read_bytes() == (ROOT / "SKILL.md").read_bytes()


def test_the_bundle_holds_no_tests_caches_or_paths_of_this_machine():
    files = bundle_files()
    assert not [name for name in files if "__pycache__" in name or name.startswith(("tests/", "scripts/test"))]
    assert not [name for name, content in files.items() if f"{ROOT}/".encode() in content]


def test_an_upgrade_replaces_and_removes_our_files_and_keeps_the_users(small):
    files, folder = small
    (folder / "references/mine.md").write_text("mine")
    (folder / "scripts/run.sh").chmod(0o644)
    assert install(folder.parent)["written"] == []
    files["references/a.md"] = b"new"
    del files["old/b.md"]
    before = contents(folder)
    planned = install(folder.parent, "--dry-run")
    assert contents(folder) == before and planned == install(folder.parent)
    assert (planned["written"], planned["removed"]) == (["references/a.md"], ["old/b.md"])
    assert [(folder / f"references/{name}.md").read_text() for name in ("a", "mine")] == ["new", "mine"]
    assert not (folder / "old").exists() and (folder / "scripts/run.sh").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("name", ["SKILL.md", "old/b.md", "added.md"])
def test_an_edit_stops_the_install_until_it_is_forced(small, name):
    files, folder = small
    (folder / name).write_text("mine")
    files |= {"references/a.md": b"new", "added.md": b"ours"}
    del files["old/b.md"]
    before = contents(folder)
    result = command("skill", "install", folder.parent)
    assert (result.status, result.error["code"], result.error["file"]) == (2, "skill-edited", str(folder / name))
    assert contents(folder) == before
    assert install(folder.parent, "--force")["edited"] == [name]
    assert all((folder / path).read_bytes() == content for path, content in files.items())


@pytest.mark.parametrize("record", ["", "[]", '{"files": 3}'])
def test_without_a_usable_record_whatever_differs_is_an_edit(small, record):
    files, folder = small
    (folder / ".installed.json").write_text(record)
    files["SKILL.md"] = b"new"
    assert command("skill", "install", folder.parent).error["code"] == "skill-edited"


def test_a_record_cannot_remove_files_outside_the_skill(small):
    _, folder = small
    record = json.loads((folder / ".installed.json").read_text())
    outside = shutil.copy(folder / "SKILL.md", folder.parent / "outside.md")
    record["files"]["../outside.md"] = record["files"]["SKILL.md"]
    (folder / ".installed.json").write_text(json.dumps(record))
    assert install(folder.parent, "--force")["removed"] == [] and outside.exists()


def test_bad_targets_are_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "vlm-grpo").symlink_to(ROOT)
    for target in (tmp_path / "file", tmp_path, ROOT / "sub-skills"):
        result = command("skill", "install", target, "--dry-run")
        assert (result.status, result.error["code"]) == (2, "skill-blocked")
    for words in ([], ["instal", "x"], ["install"], ["install", ""]):
        assert command("skill", *words).error["code"] == "bad-argument"
