"""Splits and slices after the @ of a data path."""

import random
from contextlib import closing

import datasets
import pytest
from datasets.arrow_reader import ReadInstruction
from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.containers import parse_split
from vlm_grpo.data.dataset import open_held_out_rows, open_training_rows

from tests.support.rows import write_jsonl
from tests.support.running import command, settings_of, succeed

ROWS = [{"problem": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(10)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "train.jsonl", ROWS)


def answers(name, held_out=False):
    settings = settings_of(data_file_paths=name, val_file_paths=name)
    with closing((open_held_out_rows if held_out else open_training_rows)(settings)) as rows:
        return [int(example.answer) for example in rows]


def check(**values):
    return command("check", "--data_only", reward_funcs="accuracy", **values)


def splits(**ranges):
    return datasets.DatasetDict({name: datasets.Dataset.from_list(ROWS[at]) for name, at in ranges.items()})


def test_one_file_is_sliced_into_training_and_held_out_rows():
    assert check(data_file_paths="train.jsonl@train[:90%]").json["rows"] == 9
    result = check(data_file_paths="train.jsonl@train[:90%]", val_file_paths="train.jsonl@train[90%:]")
    assert (result.json["rows"], result.json["held_out_rows"], result.codes()) == (9, 1, [])
    assert answers("train.jsonl@train[:2]+train[-1:]:train.jsonl@train[4:5]") == [1, 2, 10, 5]


def test_slices_take_the_rows_that_the_datasets_library_takes():
    rng = random.Random(0)
    for _ in range(500):
        count, unit = rng.randint(100, 999), rng.choice(["%", ""])
        start, stop = (rng.choice(["", f"{rng.randint(-100, 100)}{unit}"]) for _ in range(2))
        rounding = rng.choice(["", "(pct1_dropremainder)"]) if "%" in start + stop else ""
        text = f"train[{start}:{stop}]{rounding}"
        (theirs,) = ReadInstruction.from_spec(text).to_absolute({"train": count})
        assert parse_split(text, "")[0].rows(count) == range(theirs.from_, theirs.to), text


def test_a_slice_spans_the_files_of_a_folder_and_keeps_line_numbers(tmp_path):
    (tmp_path / "set").mkdir()
    for number in range(3):
        write_jsonl(tmp_path / f"set/train-{number}.jsonl", [*ROWS[3 * number : 3 * number + 3]])
    with closing(open_training_rows(DataConfig.of(settings_of(data_file_paths="set@train[2:4]")))) as rows:
        assert [str(example.origin) for example in rows] == ["set/train-0.jsonl:3", "set/train-1.jsonl:1"]


@pytest.mark.parametrize(
    ("split", "code"),
    [
        ("train[:101%]", "bad-value"),
        ("train[a:b]", "bad-value"),
        ("train[5]", "bad-value"),
        ("train[:1%]", "no-rows"),
    ],
)
def test_a_bad_slice_is_reported_with_the_complete_path(split, code):
    error = check(data_file_paths=f"train.jsonl@{split}").error
    assert (error["code"], error["file"]) == (code, f"train.jsonl@{split}")


@pytest.mark.parametrize("name", ["saved", "owner/set"])
def test_a_data_set_is_validated_on_its_held_out_split(name, monkeypatch):
    both = splits(train=slice(7), test=slice(7, 8), validation=slice(8, 10))
    both.save_to_disk("saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: both[split] if split else both)
    assert (answers(name), answers(name, held_out=True)) == ([1, 2, 3, 4, 5, 6, 7], [9, 10])
    assert answers(f"{name}@test+train[:2]", held_out=True) == [8, 1, 2]
    result = check(data_file_paths=name, val_file_paths=name)
    assert result.codes() == ["settings-inferred"] and "'validation'" in result.stderr


def test_a_data_set_without_a_held_out_split():
    splits(train=slice(3)).save_to_disk("only")
    assert check(data_file_paths="only", val_file_paths="only").codes("warning") == ["held-out-overlap"]
    splits(train=slice(3), testmini=slice(3, 5)).save_to_disk("other")
    assert "train, testmini" in check(data_file_paths="other", val_file_paths="other").error["fix"]
    result = succeed("check", "--data_only", data_file_paths="other/train@test", reward_funcs="accuracy")
    assert result.codes("warning") == ["setting-no-effect"]


def test_a_separate_data_set_may_hold_out_its_train_split():
    splits(train=slice(3)).save_to_disk("trained")
    splits(train=slice(3, 5), extra=slice(5, 6)).save_to_disk("separate")
    result = check(data_file_paths="trained", val_file_paths="separate")
    assert result.codes("warning") == ["settings-inferred"] and "'train'" in result.stderr
    assert result.json["held_out_rows"] == 2
