import re

import pytest
from vlm_grpo.config.reference import reference_page

from tests.skill.codes import TROUBLESHOOTING, codes_in, entries, source_codes, troubleshooting_page
from tests.skill.pages import PAGES, absent_files, dead_links, links_of
from tests.support.running import ROOT

SUB_SKILLS = sorted(ROOT.glob("sub-skills/*/SKILL.md"))


def test_the_configuration_reference_is_current():
    assert TROUBLESHOOTING.with_name("configuration-reference.md").read_text() == reference_page() + "\n"


def test_links_anchors_and_named_files_exist():
    assert dead_links(ROOT) + absent_files(ROOT) == []


def test_a_dead_link_is_noticed(tmp_path):
    links = "[a](#a-b) [b](#b) [c](c.md) [d](..) ![e](e.png) `[f](code.md)` `scripts/test.sh`"
    (tmp_path / "SKILL.md").write_text(f"# A `b`?\n\n{links}")
    assert (len(dead_links(tmp_path)), absent_files(tmp_path)) == (4, ["SKILL.md: scripts/test.sh"])


def test_the_root_is_short_and_every_page_is_one_hop_from_a_skill():
    assert len((ROOT / "SKILL.md").read_text().splitlines()) < 150
    assert set(SUB_SKILLS) <= {path for path, _ in links_of(ROOT / "SKILL.md")}
    linked = {path for page in [ROOT / "SKILL.md", *SUB_SKILLS] for path, _ in links_of(page)}
    assert {page for page in PAGES if page.parent != ROOT} - linked == set()


@pytest.mark.parametrize("page", SUB_SKILLS, ids=lambda page: page.parent.name)
def test_a_sub_skill_has_its_parts_and_a_script(page):
    text = page.read_text()
    parts = ["Route here for", "Route elsewhere", r"## Workflow\n\n1\. ", "```sh", "## Pitfalls"]
    parts += ["## (Bundled files|Files)", r"scripts/\w+\.(sh|py)"]
    assert [part for part in parts if not re.search(part, text)] == []


def test_every_finding_code_has_an_entry_and_every_entry_a_code():
    assert source_codes() == {code for codes in entries().values() for code in codes}


def test_troubleshooting_leads_to_every_entry():
    assert TROUBLESHOOTING.read_text() == troubleshooting_page(), "run python -m tests.skill.codes"


def test_codes_are_found_however_they_are_written():
    source = """
NAMED = "named"
TABLE = {"x": ("in-a-table", "message")}
class Finding:
    level: str
    code: str
def warn(self, step, code): ...
Finding("note", "plain" if x else "other"), log.warn(1, "helper"), RunError(NAMED), replace(f, code="keyword")
InputError(f"shard-{kind}", "message"), open(name, encoding="utf-8")
"""
    expected = {"named", "in-a-table", "plain", "other", "helper", "keyword", "f'shard-{kind}'"}
    assert codes_in([source]) == expected
