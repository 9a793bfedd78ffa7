import base64
import io
import json
import shutil
from html.parser import HTMLParser

import pytest
from PIL import Image
from vlm_grpo.tools.report.frames import FAMILY_FRAMES, Frames

from tests.support import logs
from tests.support.episodes import GAMES
from tests.support.forms import as_skyrl
from tests.support.logs import RUNS, run_folder
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, settings_of, succeed

MARKUP = '</pre><script>alert(1)</script><img src="x.png" onerror="a()">{{ 7 * 7 }}&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, tag, name):
        return [attributes[name] for kind, attributes in self.tags if kind == tag and name in attributes]

    @property
    def image_sizes(self):
        return [
            Image.open(io.BytesIO(base64.b64decode(uri.split(",")[1]))).size for uri in self.values("img", "src")
        ]


def reply(text, accuracy=0.0, **more):
    return {"text": text, "score": {"total": accuracy + 1, "parts": {"accuracy": accuracy, "format": 1.0}}, **more}


def group(replies, answer="cat", images=("a.png",), question="What?", **more):
    prompt = [
        {"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": question}]}
    ]
    record = {"file": "rows.jsonl", "line": 1, "prompt": prompt, "images": list(images), "answer": answer}
    return record | {"completions": replies, **more}


def folder_with(tmp_path, groups, **settings):
    """A run that was started in tmp_path, with relative paths."""
    picture(tmp_path / "a.png", size=(200, 100))
    folder = run_folder(
        tmp_path / "runs/first", RUNS["learning"], finished=True, output_dir="runs/first", **settings
    )
    (folder / "rollouts").mkdir()
    (folder / "rollouts/step-000030.jsonl").write_text("".join(json.dumps(one) + "\n" for one in groups))
    return folder


def page_of(folder, codes=(), **values):
    result = succeed("report", folder, **values)
    assert result.codes() == list(codes)
    return Page(folder / result.json["report"])


def test_a_real_runs_page_has_its_curves_and_the_images_inside_its_rows(run, tmp_path):
    for name, size in (("a", (64, 48)), ("b", (40, 90))):
        picture(tmp_path / f"{name}.png", size=size)
    rows = [as_skyrl(row(f"<image>Is it {name}?", name, image=f"{name}.png"), tmp_path) for name in "ab"]
    rows = write_jsonl(
        tmp_path / "embedded.jsonl", [{k: v for k, v in r.items() if k != "env_class"} for r in rows]
    )
    succeed("train", **run | {"data_file_paths": rows, "max_steps": 1}, val_file_paths=rows, save_strategy="no")
    page = page_of(run["output_dir"])
    assert {"rewards/spread", "kl", "completion_length", "time/step"} <= set(page.values("figure", "data-metric"))
    assert sorted(page.image_sizes) == [(40, 90)] * 2 + [(64, 48)] * 2
    assert all(words in page.text for words in ("too_early", "Is it b?", "Before", "After step 1"))
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[::-1]))
    assert page_of(run["output_dir"], ["report-incomplete"]).image_sizes == []


def test_a_real_episodes_page_has_its_observations(run):
    run |= {"data_file_paths": None, "reward_funcs": None, "question_template": None, "max_steps": 1}
    succeed("train", **run, env=f"{GAMES}:Recall", max_turns=3, save_strategy="no")
    page = page_of(run["output_dir"])
    assert (
        "environment" in page.text and page.image_sizes and "episode/turns" in page.values("figure", "data-metric")
    )


def test_markup_is_escaped_and_nothing_is_fetched(tmp_path):
    turns = [
        {"role": "user", "text": MARKUP, "images": ["https://example.invalid/a.png", "data:text/html;base64,PGI+"]}
    ]
    boxes = json.dumps([{"bbox_2d": [1, 2, 30, 40], "label": MARKUP}])
    replies = [reply(f"{MARKUP}\x1b\ud83d"), reply(boxes, turns=turns)]
    groups = [group(replies, boxes, ["a.png", MARKUP], MARKUP, file=MARKUP)]
    settings = {
        "run_name": MARKUP,
        "reward_function_kwargs": {"api_key": "opensesame"},
        "reply_box_frame": "pixels",
    }
    page = page_of(folder_with(tmp_path, groups, **settings), ["report-incomplete"])
    assert f"{MARKUP}\\x1b\\ud83d" in page.text and "opensesame" not in page.text and "url(" not in page.text
    attributes = [(name, value) for _, pairs in page.tags for name, value in pairs.items()]
    assert "script" not in dict(page.tags) and not any(name.startswith("on") for name, _ in attributes)
    assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))
    assert any(policy.startswith("default-src 'none'") for policy in page.values("meta", "content"))


@pytest.mark.parametrize(
    ("model_type", "written"),
    [("idefics3", [20, 10, 100, 50]), ("qwen3_vl", [100, 100, 500, 500]), ("qwen2_5_vl", [14, 5.6, 70, 28])],
)
def test_a_right_box_lies_on_its_label_in_every_frame(tmp_path, model_type, written):
    text = f"<think>Not [0, 0, 5, 5].</think><answer>{written}</answer>"
    folder = folder_with(
        tmp_path, [group([reply(text)], "[0.1, 0.1, 0.5, 0.5]")], box_frame="unit", max_pixels=12544
    )
    assert len(page_of(folder, ["report-incomplete"]).values("polygon", "points")) == 1
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"patch_size": 14, "max_pixels": 12845056}))
    assert page_of(folder).values("polygon", "points") == ["20.0,10.0 100.0,10.0 100.0,50.0 20.0,50.0"] * 2


@pytest.mark.parametrize("limits", [{}, {"max_pixels": 5000}, {"min_pixels": 40000, "max_pixels": 90000}])
def test_the_box_frames_match_the_model_families_and_the_processor(tiny, tmp_path, limits):
    from vlm_grpo.data.example import Example, Media, Message, Origin
    from vlm_grpo.models.families.registry import FAMILIES
    from vlm_grpo.training.model_setup import open_model

    assert {name: one.box_frame for name, one in FAMILIES.items() if one.box_frame != "pixels"} == FAMILY_FRAMES
    settings = settings_of(model_name_or_path=tiny("qwen2_5_vl"), **limits)
    frames, (_, encoder) = Frames(tmp_path, settings.model_dump(), tmp_path), open_model(settings)
    for size in [(64, 48), (30, 30), (70, 98), (640, 480), (900, 20), (210, 230)]:
        message = Message("user", (Media(str(picture(tmp_path / "a.png", size=size))), "?"))
        prompt = encoder.encode(Example((message,), "?", "", Origin("", 1)))
        assert (size, frames.view(size).resized) == prompt.first_image_sizes


def test_an_episode_is_shown_turn_by_turn(tmp_path):
    seen = base64.b64encode(picture(tmp_path / "b.png", size=(31, 17)).read_bytes()).decode()
    turns = [
        {"role": "assistant", "text": "zoom in", "images": []},
        {"role": "user", "text": "Here it is.", "images": [f"data:image/png;base64,{seen}"]},
        {"role": "assistant", "text": "a tabby", "images": []},
    ]
    page = page_of(folder_with(tmp_path, [group([reply("a tabby", turns=turns)], images=turns[1]["images"])]))
    assert "model zoom in environment Here it is. model a tabby" in " ".join(page.text.split())
    assert page.image_sizes == [(31, 17)] * 2


def test_each_rewards_mean_and_standard_deviation_are_shown_with_the_replies(tmp_path):
    groups = [group([reply("dog"), reply("cat", 1.0)]), group([reply("cow"), reply("cow")])]
    text = " ".join(page_of(folder_with(tmp_path, groups)).text.split())
    assert "accuracy0.2500.354 format1.0000.000" in text and "2 times" in text and text.count("cow") == 1


def test_a_moved_run_finds_its_images_through_base_dir(tmp_path):
    moved = shutil.move(folder_with(tmp_path, [group([reply("cat")])]), tmp_path / "moved")
    assert "Not found: a.png" in page_of(moved, ["report-incomplete"]).text
    assert page_of(moved, base_dir=tmp_path).image_sizes == [(200, 100)]


def test_a_damaged_file_of_groups_leaves_the_rest_of_the_page(tmp_path):
    assert "learning" in page_of(folder_with(tmp_path, [{"completions": 3}]), ["report-incomplete"]).text


def test_a_long_log_gives_a_small_page_that_keeps_its_spikes(tmp_path):
    rows = logs.steps_of(logs.curve(0.2, 0.7, 3000), kl=[0.01] * 1234 + [500.0] + [0.01] * 1765)
    (tmp_path / "train.log").write_text(logs.easyr1_file(rows))
    assert succeed("report", tmp_path / "train.log").json["report"] == str(tmp_path / "train.log.html")
    page = Page(tmp_path / "train.log.html")
    kl = page.values("polyline", "points")[2 * page.values("figure", "data-metric").index("kl")]
    assert len({point.split(",")[1] for point in kl.split()}) == 2 and len(kl.split()) <= 302


@pytest.mark.parametrize(
    "values", [{"steps": 29}, {"groups": -1}, {"output": "metrics.jsonl"}, {"base_dir": "nowhere"}]
)
def test_wrong_options_are_bad_input_and_write_nothing(tmp_path, values):
    folder = folder_with(tmp_path, [group([reply("cat")])])
    assert command("report", folder, **values).status == 2 and not list(folder.glob("*.html"))


@pytest.mark.parametrize(
    ("accuracy", "figure"),
    [
        ([0.1, 0.5, 0.3, 0.9], "Reward: accuracy, mean of all steps0.45"),
        ([0.1, *[0.3, 0.5] * 7, 0.9], "Reward: accuracy0.34 → 0.50 (within noise)"),
        ([0.2] * 20 + [0.8] * 20 + [0.4] * 20, "Reward: accuracy0.20 → peak 0.80 → 0.40"),
    ],
)
def test_the_figures_at_the_top_are_means_of_several_steps(tmp_path, accuracy, figure):
    folder = run_folder(tmp_path, logs.steps_of(accuracy), finished=True)
    assert figure in page_of(folder).text
