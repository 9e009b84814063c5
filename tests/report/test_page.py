import html.parser
import json
import pickle
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import tightfit
from tightfit.planner.choose import Planner

NAME = "</td><script>document.title='ran'</script> & $x^$ <img src=x>"
BUDGET = 1900 << 10
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def stepped(budget):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    tightfit.fit(model, budget, optimizer=torch.optim.AdamW(model.parameters()))
    model(torch.randn(512, 64)).sum().backward()
    return model


@pytest.fixture(scope="module")
def model():
    return stepped(BUDGET)


@pytest.fixture
def plan(model):
    found = tightfit.plan_of(model)
    object.__setattr__(found.segments[0], "name", NAME)
    return found


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text)


def assert_shows(source):
    page = Page(source)
    assert any(text.startswith(NAME) for text in page.texts)
    assert {"svg", "table"} <= page.tags and not {"script", "img", "link"} & page.tags
    assert all(link.startswith("#") for link in page.links)
    assert {"weights", "gradients", "activations", "scratch", "budget 1.9 MiB"} <= set(page.texts)
    return page


def test_the_stack_rises_to_the_peak_and_no_further(plan):
    samples = plan._outlook.timeline()
    assert max(sum(sample.usage) for sample in samples) == plan.peak <= BUDGET < plan.unconstrained
    assert min(min(sample.usage) for sample in samples) >= 0
    times = [sample.start_seconds for sample in samples]
    assert times == sorted(times) and times[-1] <= plan.seconds
    gradients = [sample.usage.gradients for sample in samples]
    assert gradients == sorted(gradients) and gradients[0] == 0 < gradients[-1] <= samples[0].usage.weights


def test_the_curve_tells_what_another_budget_gets(plan):
    curve = plan._outlook.curve()
    assert (curve[0][0], curve[-1][0]) == (plan.floor, plan.unconstrained)
    budget, seconds = curve[1]
    other = tightfit.plan_of(stepped(budget))
    assert (other.peak, other.seconds) == (budget, seconds) and seconds > plan.seconds


def test_a_plan_is_plain_data_and_has_no_curve_until_it_is_drawn(model, monkeypatch):
    monkeypatch.delattr(Planner, "within")
    plan = tightfit.plan_of(model)
    assert pickle.loads(pickle.dumps(plan)) == plan and json.loads(plan.to_json())["peak"] == plan.peak


def test_the_page_and_the_notebook_load_nothing_and_keep_names_as_text(plan, tmp_path):
    plan.plot(tmp_path / "plan.html")
    assert_shows((tmp_path / "plan.html").read_text())
    assert "html" not in assert_shows(plan._repr_html_()).tags


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_a_browser_shows_it(plan, tmp_path):
    plan.plot(tmp_path / "plan.html")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    command = [BROWSER, *flags, "--dump-dom", (tmp_path / "plan.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "tightfit plan" in assert_shows(shown).texts


def test_pictures_go_by_their_suffix(plan, tmp_path):
    plan.plot(str(tmp_path / "plan.svg"))
    plan.plot(tmp_path / "plan.png")
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag.endswith("svg")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"must end in one of \.html"):
        plan.plot(tmp_path / "plan.txt")


def test_without_matplotlib_the_extra_is_named(plan, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"tightfit\[report\]"):
        plan.plot(tmp_path / "plan.html")
    assert "tightfit[report]" in plan._repr_html_() and "<table>" in plan._repr_html_()
