import base64
import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import datasets
import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.data import json_values
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.tables import DatasetRows

from tests.support.forms import FORMS
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import ROOT, command, settings_of, succeed

SCHEMAS = ROOT / "sub-skills/data-and-rewards/references/schemas"


def examples(path, **values):
    with closing(open_training_rows(DataConfig.of(settings_of(data_file_paths=path, **values)))) as dataset:
        return list(dataset.resampled(seed=0))


def content(example):
    """What the model and the rewards see, whether an image is a file or embedded."""

    def plain(part):
        if isinstance(part, str):
            return part
        return part.source if isinstance(part.source, bytes) else Path(part.source).read_bytes()

    turns = [(message.role, [plain(part) for part in message.parts]) for message in example.messages]
    return turns, example.question, example.answer, example.method


def validate(name, value):
    jsonschema.validate(value, json.loads((SCHEMAS / f"{name}.schema.json").read_text()))


def assert_forms_agree(rows, folder, tmp_path):
    seen = {}
    for name, convert in FORMS.items():
        records = [convert(one, folder) for one in rows]
        validate(name, records[0])
        with pytest.raises(jsonschema.ValidationError):
            validate(name, {"id": 1})
        path = write_jsonl(tmp_path / f"{name}.jsonl", records)
        seen[name] = [
            content(e) for e in examples(path, image_folders=folder, question_template="Q: {Question} Go.")
        ]
    assert len(seen["vlm-r1"]) == len(rows) and all(found == seen["vlm-r1"] for found in seen.values())


def test_the_four_forms_give_the_same_examples(tmp_path):
    picture(tmp_path / "a.png")
    assert_forms_agree([row("<image>Where?", [1, 2, 3, 4], image="a.png"), row("Text?", 0)], tmp_path, tmp_path)


@pytest.mark.parametrize("name", ["rec_train", "ovd_train"])
def test_the_four_forms_agree_on_real_micrographs(shared, tmp_path, name):
    assert_forms_agree(read_jsonl(shared / f"data/bccd/{name}.jsonl"), shared / "data/bccd", tmp_path)


def part_names(example):
    return [part if isinstance(part, str) else Path(part.label).name for part in example.messages[-1].parts]


def test_easyr1_markers_keys_and_jinja(tmp_path):
    (tmp_path / "t.jinja").write_text("\nSolve: {{ content | trim }} Use \\boxed{}.\n")
    rows = [{"q": " Is <image> like <image>? ", "a": 1, "pics": ["a.png", "b.png"], "level": 3}]
    keys = {"prompt_key": "q", "answer_key": "a", "image_key": "pics"}
    (example,) = examples(write_jsonl(tmp_path / "r.jsonl", rows), format_prompt=tmp_path / "t.jinja", **keys)
    assert part_names(example) == ["Solve: Is ", "a.png", " like ", "b.png", "? Use \\boxed{}."]
    assert (example.answer, example.columns["level"]) == ("1", 3)


@pytest.mark.parametrize(
    "text", ["{{ content", "{{ question }}", "no question", "{{ content.__class__.__mro__ }}"]
)
def test_a_bad_jinja_template_is_named(tmp_path, text):
    (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(InputError, match=r"bad-template.*t\.jinja"):
        examples(write_jsonl(tmp_path / "r.jsonl", [row()]), format_prompt=tmp_path / "t.jinja")


@pytest.mark.parametrize(
    ("record", "parts"),
    [
        ({"prompt": "No marker", "images": "a.png"}, ["a.png", "No marker"]),
        ({"prompt": [{"role": "user", "content": "See <image>."}], "images": ["a.png"]}, ["See ", "a.png", "."]),
        (
            {"prompt": [{"role": "user", "content": ["See", {"type": "image"}]}], "image": "a.png"},
            ["See", "a.png"],
        ),
        (
            {
                "prompt": {
                    "messages": [
                        {"role": "user", "content": [{"type": "image", "image": "a.png"}, "See <IMG_CONTEXT>"]}
                    ]
                }
            },
            ["See ", "a.png"],
        ),
        ({**row("Plural"), "images": ["a.png"]}, ["a.png", "Plural"]),
    ],
)
def test_images_are_placed_at_their_markers_or_first(tmp_path, record, parts):
    path = write_jsonl(tmp_path / "r.jsonl", [{**record, "answer": "x"}])
    assert part_names(examples(path, question_template="{Question}")[0]) == parts


@pytest.mark.parametrize(
    ("record", "code"),
    [
        ({"prompt": "<image> and <image>", "images": ["a.png"], "answer": "x"}, "media-count"),
        ({"prompt": "<image>", "pictures": ["a.png"], "answer": "x"}, "media-count"),
        ({"question": "?", "answer": "x"}, "bad-row"),
        ({"prompt": "?"}, "bad-row"),
        ({"prompt": "?", "answer": "x", "images": ["https://example.invalid/a.png"]}, "bad-row"),
        ({"prompt": "?", "answer": "x", "images": ["data:image/png;base64,A"]}, "image-broken"),
        ({"prompt": [{"role": "user", "content": "?"}, *[{"role": "assistant", "content": "x"}] * 2]}, "bad-row"),
        ({"prompt": [{"role": "assistant", "content": "x"}], "answer": "x"}, "bad-row"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}], "answer": "x"}, "bad-row"),
    ],
)
def test_rows_that_cannot_be_read_are_refused(tmp_path, record, code):
    with pytest.raises(InputError, match=rf"{code}.*:1: "):
        examples(write_jsonl(tmp_path / "r.jsonl", [record]))


def test_data_source_routes_rows_to_methods(tmp_path):
    sources = ["openai/gsm8k", "hiyouga/geometry3k", "math_dapo", "mine", "other"]
    path = write_jsonl(tmp_path / "r.jsonl", [{"prompt": "?", "answer": 1, "data_source": s} for s in sources])
    methods = [example.method for example in examples(path, reward_by_source={"mine": "math"})]
    assert methods == ["gsm8k", "geo3k", "xtuner_dapo", "math", "default"]


ROWS = [{"problem": f'"{n}" ] é?', "answer": str(n), "images": []} for n in range(70)]


def to_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    pq.write_table(table.append_column("kind", table["answer"].dictionary_encode()), path, row_group_size=50)


def to_folder(path, rows):
    to_parquet(path / "data/train-00000.parquet", rows[:40])
    to_parquet(path / "data/train-00001.parquet", rows[40:])
    to_parquet(path / "data/test-00000.parquet", rows[:3])
    for stray in ("README.md", ".DS_Store", "data/._train-00000.parquet", "train_stats.json"):
        (path / stray).write_text("{}")


WRITERS = {
    "rows@v1.jsonl": write_jsonl,
    "lines.json": write_jsonl,
    "array.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "pretty.json": lambda path, rows: path.write_text(
        json.dumps(rows, indent=2), encoding="utf-16", newline="\r\n"
    ),
    "objects.jsonl": lambda path, rows: path.write_text("\n".join(json.dumps(one, indent=1) for one in rows)),
    "rows.parquet": to_parquet,
    "folder": to_folder,
    "saved": lambda path, rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_the_same_rows(tmp_path, name, monkeypatch):
    monkeypatch.setattr(json_values, "_CHUNK", 37)  # so that values cross chunk boundaries
    WRITERS[name](tmp_path / name, ROWS)
    assert [(e.question, e.answer) for e in examples(tmp_path / name)] == [
        (r["problem"], r["answer"]) for r in ROWS
    ]


def test_a_folder_split_is_selected_by_name(tmp_path):
    to_folder(tmp_path / "set", ROWS)
    assert len(examples(f"{tmp_path}/set@test")) == 3
    with pytest.raises(InputError, match="validation"):
        examples(f"{tmp_path}/set@validation")


def test_images_as_bytes_in_parquet_and_through_the_datasets_library(tmp_path, run, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    pixels = picture(tmp_path / "a.png").read_bytes()
    rows = datasets.Dataset.from_list(
        [{"problem": "<image>?", "answer": "x", "images": [{"bytes": pixels, "path": "gone.png"}]}] * 2
    )
    rows.cast_column("images", datasets.List(datasets.Image())).to_parquet(tmp_path / "set/data/test-0.parquet")
    assert DatasetRows(str(tmp_path / "set"), "test").record(1)["images"][0]["bytes"] == pixels
    succeed("train", **run | {"data_file_paths": f"{tmp_path}/set@test"})


def test_a_hub_name_goes_to_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, split: datasets.Dataset.from_list([{"prompt": name, "answer": split}]),
    )
    assert [(e.question, e.answer) for e in examples("owner/set@test")] == [("owner/set", "test")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[\n{"a": 1},\n{"a": \'x\'}\n]', r"bad-json.*:3: "),
        ('[\n{"a": 1},\n', "never closed"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("PAR1 cut", "Parquet"),
    ],
)
def test_a_broken_container_names_the_cause(tmp_path, text, expected):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match=expected):
        examples(tmp_path / "r.json")


def test_a_row_of_a_json_array_reports_its_first_line(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(ROWS[:2], indent=1))
    assert [example.origin.line for example in examples(tmp_path / "r.json")] == [2, 7]


def test_a_field_may_change_type_late_in_the_file(tmp_path):
    picture(tmp_path / "a.png")
    rows = [row(image="a.png")] * 600 + [row(image=["a.png", "a.png"]), row(image=None), row(answer={"k": 1})]
    path = write_jsonl(tmp_path / "r.jsonl", rows)
    assert succeed("check", "--data_only", data_file_paths=path).json["rows"] == 603
    assert [len(example.media) for example in examples(path)[599:]] == [1, 2, 0, 0]


@pytest.fixture
def meta(tmp_path):
    (tmp_path / "media").mkdir()
    picture(tmp_path / "media/a.png")
    for name in "ab":
        rows = [FORMS["xtuner"](row(f"{name}{n}", image="a.png"), None) for n in range(10)]
        rows[0]["prompt"].insert(0, {"role": "system", "content": "Own"})
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    sets = {
        "first": {"annotation": "a.jsonl", "media_root": "media", "sample_ratio": 2.5, "system_message": "Think"},
        "second": {"annotation": [str(tmp_path / "b.jsonl")], "media_root": "media", "sample_ratio": 0.3},
    }
    validate("xtuner-meta", sets)
    (tmp_path / "meta.json").write_text(json.dumps(sets, indent=2))
    return tmp_path / "meta.json"


def test_a_meta_file_sets_sample_ratios_folders_and_system_messages(meta):
    found = examples(meta)
    copies = Counter(example.question for example in found)
    assert sorted(n for q, n in copies.items() if q[0] == "a") == [2] * 5 + [3] * 5
    assert [n for q, n in copies.items() if q[0] == "b"] == [1] * 3
    assert {tuple(m.text for m in e.messages[:-1]) for e in found if e.question[0] == "a"} == {("Think",)}
    assert succeed("check", "--data_only", data_file_paths=meta).json["rows"] == 28


def test_no_copy_of_a_held_out_row_is_trained_on(meta, run):
    succeed(
        "train",
        **run | {"data_file_paths": meta, "prompts_per_step": 1, "max_steps": 20},
        val_split_ratio=0.3,
        beta=0,
    )

    def places(pattern):
        return {(g["file"], g["line"]) for path in run["output_dir"].glob(pattern) for g in read_jsonl(path)}

    assert len(places("validation/*")) == 6 and not places("validation/*") & places("rollouts/*.jsonl")


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [("2.5", "-1", "bad-meta"), ('"second"', '"first"', "bad-meta"), ("a.jsonl", "c.jsonl", "file-missing")],
)
def test_a_bad_meta_file_is_refused(meta, old, new, code):
    meta.write_text(meta.read_text().replace(old, new))
    assert command("check", "--data_only", data_file_paths=meta).error["code"] == code


def test_a_misspelt_meta_key_gets_a_suggestion(meta):
    meta.write_text(meta.read_text().replace("sample_ratio", "sample_rate"))
    assert "Did you mean sample_ratio" in succeed("check", "--data_only", data_file_paths=meta).stderr


def test_rows_written_by_other_tools_are_read(tmp_path):
    bare = base64.b64encode(picture(tmp_path / "a.png").read_bytes()).decode()
    rows = [
        {"problem": "?", "solution": "<think>2 and 1.</think>\n<answer>3</answer>", "image": float("nan")},
        {"problem": "?", "answer": 3.0, "images": [bare], "extra_info": {"annotation": "mine"}},
        {"prompt": json.dumps([{"role": "user", "content": "?"}]), "answer": "3"},
    ]
    for number, record in enumerate(rows):
        (example,) = examples(write_jsonl(tmp_path / "r.jsonl", [record]))
        assert (example.question, example.answer, len(example.media)) == ("?", "3", number % 2)


def test_a_folder_is_split_into_training_and_held_out_files_and_reports_files_left_out(tmp_path):
    (tmp_path / "train.json").write_text(json.dumps(ROWS[:3]))
    write_jsonl(tmp_path / "train_more.jsonl", ROWS[3:5])
    write_jsonl(tmp_path / "validation.jsonl", ROWS[5:6])
    result = succeed(
        "check", "--data_only", data_file_paths=tmp_path, val_file_paths=tmp_path, reward_funcs="accuracy"
    )
    assert (result.json["rows"], result.json["held_out_rows"], set(result.codes())) == (5, 1, {"files-left-out"})
    same = {"data_file_paths": tmp_path, "val_file_paths": tmp_path / "train.json"}
    assert "held-out-overlap" in succeed("check", "--data_only", **same).codes("warning")
