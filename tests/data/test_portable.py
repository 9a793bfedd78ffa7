from contextlib import closing
from pathlib import Path

import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.portable import portable_record

from tests.data.reading import examples
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import settings_of

USER, ASSISTANT = {"role": "user", "content": "Is <image> a cat?"}, {"role": "assistant", "content": "yes"}
RECORDS = [
    row("What?", "<think>a</think><answer>cat</answer>", image="cat/a.png", accu_reward_method="mcq"),
    {"problem": "Is <image> like <image>?", "images": ["cat/a.png", "dog/b.png"], "answer": 3},
    {"prompt": [USER], "image": "cat/a.png", "reward_model": {"ground_truth": "4"}, "data_source": "geo3k"},
    {"prompt": "What?", "completion": "cat"},
    {"messages": [{"role": "system", "content": "Hi"}, USER, ASSISTANT], "images": ["cat/a.png"]},
    {
        "messages": [{"role": "user", "content": "<image>Find <ref-object>."}, ASSISTANT | {"content": "<bbox>"}],
        "images": ["cat/a.png"],
        "objects": {"ref": ["cat"], "bbox": [[1, 2, 20, 30]]},
    },
]


@pytest.mark.parametrize("template", [{}, {"question_template": "Say: {Question}"}, {"format_prompt": "math"}])
@pytest.mark.parametrize("source", ["rows.jsonl", "classes", "classes/../sheet.csv"])
def test_a_copy_in_another_folder_reads_as_the_original(tmp_path, monkeypatch, source, template):
    monkeypatch.chdir(tmp_path)
    for name in ("classes/cat/a.png", "classes/dog/b.png", "cat/a.png", "dog/b.png", "other/c.png"):
        Path(name).parent.mkdir(parents=True)
        picture(Path(name))
    write_jsonl(Path("rows.jsonl"), RECORDS)
    Path("sheet.csv").write_text("image,label\ncat/a.png,cat\ndog/b.png,dog\n")
    with closing(open_training_rows(DataConfig.of(settings_of(data_file_paths=source, **template)))) as rows:
        records, originals = [portable_record(rows, index) for index in range(len(rows))], list(rows)
    copy = write_jsonl(Path("other/copy.jsonl"), [record | {"completion": "new"} for record in records])

    def seen(one):
        return one.chat(), [Path(m.source).resolve() for m in one.media], one.ground_truth, one.method

    copies = examples(copy, **template)
    assert list(map(seen, copies)) == list(map(seen, originals))
    assert {one.reply for one in copies} == {"new"}
