"""What an export does to its folders, without weights."""

import os

import pytest
from vlm_grpo.core.findings import RunError
from vlm_grpo.tools.export.destination import LIST_FILE, staged
from vlm_grpo.tools.export.inspection import inspect_checkpoint

MINE = {".git/HEAD": "main", "evaluation/predictions.jsonl": "rows", "notes.md": "mine"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def export(output, files):
    with staged(output) as folder:
        write(folder, files)


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != LIST_FILE)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_replacing_an_export_deletes_only_what_it_wrote(tmp_path):
    export(out := tmp_path / "out", {"model-1.safetensors": "old", "config.json": "old", "README.md": "old"})
    write(out, MINE | {"README.md": "own", "README.md.earlier": "first", "chat_template.jinja": "own"})
    new = {"model.safetensors": "new", "README.md": "new", "chat_template.jinja": "new"}
    renamed = {
        "README.md.earlier": "first",
        "README.md.earlier.earlier": "own",
        "chat_template.jinja.earlier": "own",
    }
    for _ in range(2):
        export(out, new)
        assert texts(out) == MINE | new | renamed and os.listdir(tmp_path) == ["out"]


def test_without_a_list_nothing_is_deleted_and_no_old_weight_can_be_loaded(tmp_path):
    (out := tmp_path / "out").mkdir()
    write(out, MINE | {"model.safetensors": "old"})
    export(out, {"model-1.safetensors": "new"})
    assert texts(out) == MINE | {"model-1.safetensors": "new", "model.safetensors.earlier": "old"}


def test_files_that_cannot_be_moved_are_kept_and_reported(tmp_path, monkeypatch):
    def refuse(old, new):
        raise PermissionError(13, "Permission denied")

    export(out := tmp_path / "out", {"config.json": "old"})
    write(out, MINE)
    monkeypatch.setattr("vlm_grpo.tools.export.destination.move_users_files", refuse)
    with pytest.raises(RunError, match="The export is complete"):
        export(out, {"config.json": "new"})
    assert texts(next(tmp_path.glob("out.replaced-*"))) == MINE | {"config.json": "old"}


def test_a_finished_run_needs_no_step(tmp_path):
    write(tmp_path, {"run.json": '{"format_version": 1, "finished": true, "model_files": ["model.safetensors"]}'})
    found = inspect_checkpoint(tmp_path)
    assert (found.kind, found.step, found.resumable) == ("vlm-grpo", None, False)
