import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

from lightning_recipes import Result, report
from lightning_recipes.commands.sweep import close_sweep, sweep_outputs
from lightning_recipes.config.files import as_yaml


def write_job(number, keys, score, monitor="val/top1", direction="max", config=None):
    """The files that a sweep's job leaves. With `config`, those of a run that was started alone."""
    folder, status = Path("sweep", str(number)), "failed" if score is None else "finished"
    folder.mkdir(parents=True)
    metrics = {} if score is None else {monitor: score}
    Result(
        task="classification", recipe="r", status=status, monitor=monitor, direction=direction, metrics=metrics
    ).write(folder / "result.json")
    (folder / "config.yaml").write_text(as_yaml(config or {"seed": 0}))
    if not config:
        (folder / "job.json").write_text(json.dumps({"overrides": keys, "status": status, "start": "now"}))


def closing_tables(capsys):
    close_sweep(folder := Path("sweep").absolute(), sweep_outputs(folder), "now", with_page=False)
    tables = capsys.readouterr().out.partition("\nSweep folder")[0].strip().split("\n\n")
    return [[line.split() for line in table.splitlines()[1:]] for table in tables]


def page_tables():
    tables = re.findall("<table>.*?</table>", report("sweep").read_text(), re.S)
    return [[re.sub("<.*?>", " ", f"<{row}").split() for row in table.split("<tr")[2:]] for table in tables]


@pytest.mark.parametrize(("monitor", "direction", "order"), [("val/top1", "max", "1320"), ("val/mse", "min", "2310")])
def test_jobs_are_sorted_by_the_monitor_and_named_by_what_differs(monitor, direction, order, capsys):
    for number, score in enumerate([None, 0.9, 0.2, 0.5]):
        write_job(number, {"recipe": "r", "optimizer.lr": f"0.{number}"}, score, monitor, direction)
    [table], [page] = closing_tables(capsys), page_tables()
    assert [row[0] for row in table] == list(order)
    assert [row[0] for row in page] == [f"optimizer.lr=0.{number}" for number in order]
    assert ["best" in row for row in table] == ["best" in row for row in page] == [True, False, False, False]
    assert [line[0] for line in Path("sweep/sweep.csv").read_text().splitlines()[1:]] == list("0123")


def test_the_best_mean_wins_and_not_a_lucky_run_or_a_setting_that_lacks_a_fold(capsys):
    scores = np.random.default_rng(0).uniform(0, 0.1, (3, 3, 2)) + np.reshape([0.5, 0.7, 0.9], (3, 1, 1))
    scores[0, 0, 0] = 1
    for number, at in enumerate(itertools.product(*map(range, scores.shape))):
        keys = dict(zip(["model.name", "data.fold", "seed"], map(str, at), strict=True))
        write_job(number, keys, None if at == (2, 1, 1) else scores[at])
    (jobs, means), (page, _) = closing_tables(capsys), page_tables()
    figures = [[f"{x:.4f}" for x in (s.mean(), s.mean(1).std(ddof=1), s.mean(0).std(ddof=1))] for s in scores]
    assert means[:2] == [["1", "6", "val/top1", *figures[1], "best"], ["0", "6", "val/top1", *figures[0]]]
    assert page[:2] == [["model.name=1", "best", *figures[1], "6"], ["model.name=0", *figures[0], "6"]]
    assert means[2][:4] == ["2", "5", "of", "6"]
    assert not any("best" in row for row in jobs)


def test_scores_of_different_monitors_do_not_compete(capsys):
    write_job(0, {"monitor": "val/top1"}, 0.9)
    write_job(1, {"monitor": "val/loss"}, 0.3, "val/loss", "min")
    assert not any("best" in row for row in closing_tables(capsys)[0])


def test_released_runs_are_ranked_and_named_by_the_fewest_keys_of_their_configs():
    for number, (name, rate, loss) in enumerate([("sgd", 0.1, 0.8), ("adamw", 0.001, 0.4)]):
        config = {"run_dir": str(number), "optimizer": {"lr": rate, "name": name}}
        write_job(number, None, loss, "val/loss", None, config)
    assert page_tables() == [
        [["optimizer.name=adamw", "best", "0.4000", "1", "0.001"], ["optimizer.name=sgd", "0.8000", "0", "0.1"]]
    ]
