import os
import shutil
import subprocess
from html.parser import HTMLParser
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from lightning_recipes import Interrupted, load_recipe, report, train
from lightning_recipes.base.text import write_csv
from lightning_recipes.cli import main
from support.classification import tiny, train_tiny, write_classes
from support.runs import stop_at

pytestmark = pytest.mark.usefixtures("reports")

# The page has no script and its policy allows none, so one is run from a page that frames it.
PROBE = """<iframe src="report.html" width="375" onload="
const page = this.contentDocument, images = [...page.images];
document.body.textContent = ['images', images.length, 'broken', images.filter(i => !i.naturalWidth).length,
  'overflow', page.documentElement.scrollWidth > 375, page.body.innerText].join(' ')"></iframe>"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.sources = "", [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def in_browser(folder):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not installed")
    (folder / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    line = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    return subprocess.run([*line, (folder / "probe.html").as_uri()], capture_output=True, text=True, timeout=120).stdout


def test_a_page_shows_whole_on_a_phone_and_names_stay_text(tmp_path):
    for split in ("train", "val"):
        write_classes(tmp_path / split, {"<img src=x onerror=alert(1)>": 6, "猫 & $x$": 6})
    run = train_tiny(tmp_path, report=True)
    page = Page(run.dir / "report.html")
    assert all(source.startswith("data:image/") for source in page.sources)
    assert "script" not in page.tags
    seen = in_browser(run.dir)
    assert f"images {len(page.sources)} broken 0 overflow false" in seen
    for words in (f"{run.metrics['val/top1']:.4f}", "Confusions", "猫 &amp; $x$", "&lt;img src=x"):
        assert words in seen


def test_mistakes_come_before_curves_and_speed_last_and_flat_curves_are_dropped(colours):
    first = train_tiny(colours, run_dir="first")
    run = train_tiny(colours, init_from=str(first.dir), run_dir="second")
    rows = [[step, 1 / step, 0.1, 50 + step, 0.0] for step in range(1, 9)]
    columns = ["step", "train/loss", "train/lr", "train/images_per_second", "train/data_wait"]
    write_csv(run.dir / "metrics.csv", columns, rows)
    text = Page(report(run)).text
    order = ["at the start", "Most confident mistakes", "Confusions", "Training samples", "Curves", "Speed"]
    order += ["images a second", "How it was run"]
    assert sorted(order, key=text.index) == order
    assert "learning rate" not in text
    assert "waiting for data" not in text.partition("How it was run")[0]


@pytest.mark.parametrize(
    ("recipe", "titles"),
    [
        ("demo_sr", ["Training samples", "Bicubic, ours and the truth"]),
        ("demo_reid", ["Training samples", "Queries and their matches"]),
        ("demo_int8", ["Most confident mistakes", "Weights", "large_weights"]),
    ],
)
def test_each_task_supplies_its_pictures(recipe, titles, tmp_path):
    config = load_recipe(recipe)
    overrides, _ = import_module(f"support.{config.task}").small(config, tmp_path / "data")
    page = Page(train(recipe, {"trainer.max_steps": 2} | overrides).dir / "report.html")
    assert [title for title in titles if title not in page.text] == []


def test_an_unfinished_run_gets_a_page_that_outlives_its_data(colours):
    shutil.copytree(colours, "data")
    with pytest.raises(Interrupted):
        train("demo_classify", tiny("data", run_dir="run") | stop_at(5))
    first = report("run").read_text()
    assert "Interrupted" in first
    assert "Most confident mistakes" in first
    shutil.rmtree("data")
    assert report("run", output="again.html").read_text() == first


def test_a_sweep_is_compared_and_a_long_run_stays_small(colours):
    for rate in (0.1, 0.03):
        train_tiny(colours, run_dir=f"sweep/lr={rate}", optimizer__lr=rate)
    noise = np.random.default_rng(0).random(160_000)
    write_csv(Path("sweep/lr=0.1/metrics.csv"), ["step", "train/loss"], enumerate(noise.tolist()))
    assert main(["report", "sweep/lr=0.1", "sweep/lr=0.03"]) == 0
    for path in (Path("report.html"), report("sweep")):
        assert all(words in Page(path).text for words in ("2 runs", "optimizer.lr", "lr=0.03", "val/top1"))
        assert "optimizer.weight_decay" not in Page(path).text
        assert path.stat().st_size < 400_000


def test_a_legend_has_short_numbers_and_lies_below_the_curves(colours, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    for rate in (0.012345678901234567, 0.2):
        train_tiny(colours, run_dir=f"sweep/{rate}", optimizer__lr=rate)
    assert "lr=0.012345678901234567" in Page(report("sweep")).text
    [legend], [axes] = figures[-1].legends, figures[-1].axes
    assert {text.get_text().strip() for text in legend.texts} == {"optimizer.lr=0.0123", "optimizer.lr=0.2"}
    assert legend.get_window_extent().y1 <= axes.get_tightbbox().y0


def test_a_thousand_classes_give_a_small_page_with_a_short_list_of_confusions(tmp_path):
    write_classes(tmp_path / "train", {f"class {label}": 1 for label in range(1000)})
    brief = {"trainer__max_steps": 1, "trainer__max_epochs": None}
    path = train_tiny(tmp_path, data__val_root=tmp_path, report=True, **brief).dir / "report.html"
    assert "Commonest confusions" in Page(path).text
    assert "Curves" not in Page(path).text  # One step makes none.
    assert Page(path).tags.count("tr") == (1 + 32) + (1 + 16)  # The weakest classes, and the confusions.
    assert path.stat().st_size < 400_000


@pytest.mark.parametrize("broken", ["classification.pictures.pictures", "reporting.page.curve_charts"])
def test_a_failure_in_drawing_never_costs_a_run(broken, colours, monkeypatch, capsys):
    monkeypatch.setattr(f"lightning_recipes.{broken}", lambda *arguments: 1 / 0)
    run = train_tiny(colours, report=True)
    assert run.result.status == "finished"
    assert "division by zero" in capsys.readouterr().out
    assert (run.dir / "report.html").exists() == broken.endswith("pictures")


def test_mistakes_come_once_for_each_group_and_scores_beside_guessing(tmp_path):
    write_classes(tmp_path / "data" / "train", {"a": 6, "b": 6})
    write_classes(tmp_path / "data" / "val", {"a": 9, "b": 3}, size=(70, 90))
    rows = ([path, path.parts[-2], path.parts[-3], path.parent] for path in sorted(tmp_path.glob("data/*/*/*")))
    write_csv(tmp_path / "labels.csv", ["path", "label", "split", "part"], rows)
    keys = {"data__group_by": "part", "optimizer__lr": 0, "trainer__max_epochs": 1}
    run = train_tiny(tmp_path / "labels.csv", report=True, **keys)
    text = Page(run.dir / "report.html").text
    wrong = round(12 * (1 - run.metrics["val/top1"]))
    assert (text.count("more of its group"), f"and {wrong - 1} more of its group" in text) == (1, True)
    assert "0.7500 by always guessing a" in text
    assert "Misses against false alarms" in text
    assert "top5" not in text
