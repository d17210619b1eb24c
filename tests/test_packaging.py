import json
import os
import shutil
import subprocess
import sys

from lightning_recipes import __version__
from support.runs import REPOSITORY


def test_the_wheel_is_complete_and_trains_the_demo_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("src", "recipes", "conf"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    shipped = [path.relative_to(source / "src") for path in source.glob("src/**/*.*")]
    shipped += ["lightning_recipes" / path.relative_to(source) for path in source.glob("[rc]*/**/*.yaml")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert [str(path) for path in shipped if not (site / path).is_file()] == []

    assert (site / f"lightning_recipes-{__version__}.dist-info").is_dir()

    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(site)}
    script = "import lightning_recipes.config.files as files; print(files.shipped('recipes'))"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).startswith(str(site))
    script = (
        "import hydra; hydra.initialize(version_base='1.3'); print(hydra.compose('train', ['recipe=demo_sr'], True))"
    )
    assert str(site) in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    line = [site / "bin/lightning-recipes", "train", "recipe=demo_classify", "machine=cpu", "run_dir=run"]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, check=True)
    assert "Most confident mistakes" in (tmp_path / "run/report.html").read_text()
    assert "warn" not in (done.stdout + done.stderr).lower()
    assert json.loads((tmp_path / "run/result.json").read_text())["metrics"]["val/top1"] >= 0.95
