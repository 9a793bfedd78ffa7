import csv
import shutil

import pytest
from vlm_grpo.cli.main import main
from vlm_grpo.core.findings import InputError
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply

from tests.data.reading import contents, examples
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import succeed


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def assert_three_forms_agree(labels, folder, tmp_path, question):
    """`labels` has the class of each image in `folder`."""
    for image, label in labels.items():
        (tmp_path / "classes" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / image, tmp_path / "classes" / label)
    jsonl = write_jsonl(
        tmp_path / "r.jsonl", [row(question, label, image=image) for image, label in labels.items()]
    )
    expected = contents(examples(jsonl, image_folders=folder, reward_method="all_match"))
    assert len(expected) == len(labels)
    table = write_csv(tmp_path / "r.csv", [("image", "label"), *labels.items()])
    assert contents(examples(table, image_folders=folder)) == expected
    assert contents(examples(tmp_path / "classes")) == expected


def test_fashion_as_csv_class_folders_and_jsonl_gives_the_same_examples(shared, tmp_path):
    fashion = shared / "data/fashion"
    rows = [
        (one["image"], *(turn["value"] for turn in one["conversations"]))
        for one in read_jsonl(fashion / "train.jsonl")
    ]
    question = "Classify the image. Answer with one of: bag, boot, dress, pants, shirt, shoe."
    assert_three_forms_agree({image: label for image, _, label in rows}, fashion, tmp_path, question)
    table = write_csv(tmp_path / "own.csv", [("image", "question", "answer"), *rows])
    assert contents(examples(table, image_folders=fashion)) == contents(examples(fashion / "train.jsonl"))


def test_csv_class_folders_and_jsonl_give_the_same_examples(tmp_path):
    labels = {picture(tmp_path / f"{n}.png", n).name: label for n, label in enumerate(["Öl", "007", "Öl"])}
    assert_three_forms_agree(labels, tmp_path, tmp_path, "Classify the image. Answer with one of: 007, Öl.")


def class_folders(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(root / name, seed)
    return root


def test_split_folders_ask_one_question_and_check_shows_it(tmp_path, capsys):
    names = [
        "Train/cat/a.png",
        "Train/dog/deep/b.JPG",
        "valid/cat/c.png",
        "Train/.cache/d.png",
        "Train/cat/._a.png",
    ]
    root = class_folders(tmp_path, names)
    training, (held_out,) = examples(root), examples(root, held_out=True)
    assert sorted(one.answer for one in training) == ["cat", "dog"]
    assert held_out.question == training[0].question == examples(root / "valid")[0].question
    assert contents(examples(f"{root}@val")) == contents([held_out])
    words = ["--data_file_paths", str(root), "--val_file_paths", str(root), "--prompts_per_step", "1"]
    assert main(["check", "--data_only", *words]) == 0
    printed, label = capsys.readouterr().out, training[0].answer
    assert "User: <image>Classify the image. Answer with one of: cat, dog. First output" in printed
    assert (
        f"Label: {label}\n  Reply that earns the full reward: <think>a</think><answer>{label}</answer>" in printed
    )
    assert "Method: all_match" in printed and "0 errors, 0 warnings" in printed


def test_a_slice_of_class_folders_has_every_class(tmp_path):
    root = class_folders(tmp_path, [f"{label}/{n}.png" for label in "ab" for n in range(12)])
    assert {one.answer for one in examples(f"{root}@train[-8:]")} == {"a", "b"}


@pytest.mark.parametrize(
    "names", [["images/a.png"], ["images/a.png", "masks/a.png"], ["train/a.png", "val/b.png"]]
)
def test_folders_that_are_not_classes_are_refused(tmp_path, names):
    with pytest.raises(InputError, match="no folder for each class"):
        examples(class_folders(tmp_path, names))


@pytest.mark.parametrize(
    ("name", "text", "encoding", "line"),
    [
        ("r.csv", 'image,question,answer\r\na.png,"Is it 5"",\r\nor é?",007\r\n', "utf-8-sig", 2),
        (
            "r.csv",
            'sep=;\nMy set;;\n\n File Name ;Question;LABEL;\n;;\na.png; "Is it 5"",\nor é?";007 ;\n;;;',
            "utf-8",
            6,
        ),
        ("r.tsv", 'answer\timages\tprompt\r007\t"[""a.png""]"\t"Is it 5"",\ror é?"', "utf-8", 2),
        ("r.txt", ',\timage\tquery\tsolution\r\n0\ta.png\t"Is it 5"",\nor é?"\t007\r\n', "utf-16", 2),
    ],
    ids=["excel", "semicolons and a title", "mac", "unicode text"],
)
def test_spreadsheets_as_they_are_saved(tmp_path, name, text, encoding, line):
    (tmp_path / name).write_bytes(text.encode(encoding))
    (example,) = examples(tmp_path / name)
    assert (example.question, example.answer, example.origin.line) == ('Is it 5",\nor é?', "007", line)
    assert example.media[0].source == str(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (b"a.png,cat\n", ":1: No header"),
        (b"image,label\na.png,cat,dog\n", ":2: The row has 3 cells"),
        (b"image,label\na.png,cat\nb.png\n", ":3: The cell 'label' is empty"),
        (b'image,label\na.png,"cat\nb.png,dog\n', ":2: The row's quotes"),
        (b"image,label,Label\na.png,cat,dog\n", "Two columns"),
        (b"filename,class,xmin,ymin,xmax,ymax\na.png,cat,1,1,2,2\n", "a row for each box"),
        (b"image,label\na.png,caf\xe9\n", "CSV UTF-8"),
        (b"image,label\n" + b"".join(b"a.png,text %d\n" % n for n in range(60)), "are not classes"),
    ],
    ids=range(8),
)
def test_spreadsheets_that_cannot_be_read_are_refused(tmp_path, text, problem):
    (tmp_path / "r.csv").write_bytes(text)
    with pytest.raises(InputError, match=problem):
        examples(tmp_path / "r.csv")


def test_named_columns_and_lettered_options(tmp_path):
    rows = [("Bild", "Frage", "A", "B", "C", "label", "Richtig"), ("a.png", "Which?", "cat", "dog", "", "x", "B")]
    path, keys = write_csv(tmp_path / "r.csv", rows), {"image_key": "Bild", "answer_key": "Richtig"}
    (example,) = examples(path, prompt_key="Frage", **keys)
    assert (example.question, example.answer, example.columns["label"]) == ("Which?\nA. cat\nB. dog", "B", "x")
    with pytest.raises(InputError, match="no column 'Farge'"):
        examples(path, prompt_key="Farge", **keys)


def test_a_held_out_file_with_other_classes_is_reported(tmp_path):
    class_folders(tmp_path, ["a.png", "b.png", "c.png"])
    write_csv(tmp_path / "train.csv", [("image", "label"), ("a.png", "cat"), ("b.png", "dog")])
    write_csv(tmp_path / "val.csv", [("image", "label"), ("c.png", "cat")])
    result = succeed("check", "--data_only", data_file_paths=tmp_path, val_file_paths=tmp_path, prompts_per_step=1)
    assert result.codes("warning") == ["differs-from-training"]


def test_spellings_of_one_class_are_listed_once_and_all_earn_the_reward(tmp_path):
    labels = ["café", "cafe\u0301", "cat.", "cat", "\uff43\uff41\uff54", "Cat"]
    (sheet := tmp_path / "a.csv").write_text(
        "image,label\n" + "".join(f"a.png,{one}\n" for one in labels), "utf-8"
    )
    found = examples(sheet)
    assert found[0].question.endswith("one of: café, cat.")
    for example, listed in zip(found, ["café"] * 2 + ["cat"] * 4, strict=True):
        assert GRADERS["all_match"].grade(Reply(f"<answer>{listed}</answer>", example.answer)).score == 1
