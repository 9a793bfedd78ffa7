import re

from vlm_grpo.config.reference import reference_page

from tests.support.running import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("references/*.md"), *ROOT.glob("sub-skills/**/*.md")]
TRAINING = ROOT / "sub-skills/training-workflows/references"


def test_the_configuration_reference_is_current():
    assert (TRAINING / "configuration-reference.md").read_text() == reference_page() + "\n"


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and [(page, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_finding_code_has_an_entry():
    source = "".join(path.read_text() for path in (ROOT / "runtime").rglob("*.py"))
    start = r'(?:Error|Failure|Dependency|\.error|\.failure|_warn_once|Finding)\(\s*(?:(?:"\w+"|[\w.]*level),\s*)?'
    codes = set(re.findall(start + r'"([a-z]+(?:-[a-z]+)+)"', source))
    page = "".join(line for path in PAGES for line in path.read_text().splitlines() if line.startswith("| `"))
    assert len(codes) > 40 and {code for code in codes if f"`{code}`" not in page} == set()
