import pytest

from tests.diagnostics.test_report import MARKUP, Page
from tests.support.running import command, succeed


@pytest.fixture
def runs(run, mixed, tmp_path):
    folders = [tmp_path / "lr=1e-3", tmp_path / "other"]
    succeed("train", **run | {"output_dir": folders[0]}, val_file_paths=mixed)
    changes = {"output_dir": folders[1], "learning_rate": 0.1, "question_template": MARKUP + "{Question}"}
    succeed("train", **run | changes, val_file_paths=mixed)
    return folders


@pytest.mark.slow
def test_report_has_one_table_and_one_set_of_curves(runs, tmp_path):
    result = succeed("report", *runs, output=tmp_path / "both.html").json
    assert [one["name"] for one in result["runs"]] == ["lr=1e-3", "other"]
    assert result["settings"].keys() == {"learning_rate", "question_template"}
    assert result["settings"]["learning_rate"] == ["0.001", "0.1"]
    page = Page(tmp_path / "both.html")
    assert {"reward", "entropy"} <= set(page.values("figure", "data-metric"))
    assert set(page.values("g", "data-run")) == {"lr=1e-3", "other"}
    assert MARKUP in page.text and "script" not in [tag for tag, _ in page.tags]
    assert command("report", runs[0], runs[0]).error["code"] == "bad-argument"
    assert command("report", *runs, groups=0).error["code"] == "bad-argument"


@pytest.mark.slow
def test_eval_gives_each_run_its_own_figures_and_compares_it_with_the_first(runs, tmp_path):
    together = succeed("eval", *runs, output_dir=tmp_path / "both").json
    alone = [succeed("eval", folder).json for folder in runs]
    assert [one["reward"] for one in together["runs"]] == [one["reward"] for one in alone]
    difference = alone[1]["accuracy"] - alone[0]["accuracy"]
    assert together["runs"][1]["difference"]["accuracy"] == pytest.approx(difference)
    assert "learning_rate" in Page(tmp_path / "both/comparison.html").text
