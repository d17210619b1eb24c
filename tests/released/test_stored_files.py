"""Exports, galleries, packs and the other files of a release give the answers that they gave."""

import json
import shutil

import pytest

from lightning_recipes.classification import ClassificationDataModule
from support import released
from support.layouts import samples
from support.released_files import ANSWERS, own_fit, write_shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=released.RELEASES[1:])
def release(request):
    return released.FIXTURES / request.param


@pytest.mark.parametrize("name", ANSWERS)
def test_it_answers_as_it_did(name, release, inputs, tmp_path):
    then = json.loads((release / "answers.json").read_text())[name]
    now = ANSWERS[name](shutil.copytree(release / "files", tmp_path / "files"), inputs)
    now = {key: now[key] for key in then} if isinstance(then, dict) else now
    assert now == pytest.approx(then, abs=2e-2 if "int8" in name else 2e-3)


def test_a_checkpoint_of_the_users_trainer_continues(release, inputs, capsys):
    assert own_fit(inputs, 2, release / "files/own_trainer.ckpt").global_step == 8
    assert "Warning" not in capsys.readouterr().out


def test_a_shard_index_is_read_or_made_again(release, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "cache"))
    shards = write_shard(inputs, tmp_path / "shards/train-0.tar")
    expected = samples(ClassificationDataModule(shards))
    [index] = (tmp_path / "cache").rglob("*.npz")
    index.unlink()
    shutil.copytree(release / "files/shard_index", index.parent, dirs_exist_ok=True)
    assert samples(ClassificationDataModule(shards)) == expected
