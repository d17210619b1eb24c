"""Label files as labelling tools write them, and the one rule for the paths in them."""

import json
import shutil

import pytest

from lightning_recipes import RecipeError
from lightning_recipes.data.findings import Findings
from lightning_recipes.reid.layouts.walker import IdentityWalker
from support.layouts import read, write

IMAGES = {"a 1.png": 1, "b.png": 2, "c.png": 3}
TRAIN = {"train": [(1, "cat"), (3, "cat"), (2, "dog")]}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def studio(*addresses):
    rows = (
        f"{n},1,{label},2026-03-01,{n},{at},2.5\n" for n, (label, at) in enumerate(zip(LABELS, addresses, strict=True))
    )
    return "annotation_id,annotator,choice,created_at,id,image,lead_time\n" + "".join(rows)


LABELS = ("cat", "dog", "cat")
EXPORTS = {
    "roboflow": under(
        "train", IMAGES | {"_classes.csv": "filename, cat, dog\na 1.png, 1, 0\nb.png, 0, 1\nc.png, 1, 0\n"}
    ),
    "one-hot floats": under("images", IMAGES)
    | {"truth.csv": ";image;cat;dog;fox\n0;a 1;1.0;0.0;0.0\n1;b;0.0;1.0;0.0\n2;c;1.0;0.0;0.0"},
    "one-hot flags": IMAGES | {"labels.csv": "dog,cat,file\nFALSE,TRUE,a 1.png\nTRUE,FALSE,b.png\nFALSE,TRUE,c.png"},
    "one-hot with remarks": IMAGES | {"labels.csv": "file,cat,dog,remarks\na 1.png,1,0,dark\nb.png,0,1\nc.png,1,0,"},
    "hugging face": {"train/part_0/a 1.png": 1, "train/part_0/b.png": 2, "train/part_1/c.png": 3}
    | {
        "train/metadata.jsonl": lines(
            {"file_name": "part_0/a 1.png", "label": "cat", "size": [8, 8]},
            {"label": ["dog"], "file_name": "part_0/b.png"},
            {"file_name": "part_1/c.png", "label": "cat", "note": "a\nb, c"},
        )
    },
    "captions beside classes": {"cat/1.png": 1, "dog/2.png": 2, "cat/3.png": 3}
    | {"metadata.jsonl": lines({"file_name": "cat/1.png", "text": "A cat"})},
    "flags beside classes": {"cat/1.png": 1, "dog/2.png": 2, "cat/3.png": 3}
    | {"metadata.csv": "file_name,blurred,night\ncat/1.png,0,0\ndog/2.png,1,1\ncat/3.png,1,0"},
    "label studio": under("photos", IMAGES)
    | {
        "export.csv": studio(
            "/data/local-files/?d=photos/a%201.png", "/data/upload/3/b.png", "/data/upload/3/0f3a2b1c-c.png"
        )
    },
    "label studio in a cloud": under("photos", IMAGES)
    | {"export.csv": studio("s3://bucket/photos/a 1.png", "https://example.org/x/b.png?key=1", "gs://bucket/c.png")},
}


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_gives_its_labels(export, tmp_path, capsys):
    write(tmp_path, EXPORTS[export])
    assert read(tmp_path, splits=["train"]) == TRAIN
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", "file,cat,dog\nb.png,1,0\nc.png,0,0", "line 3: c.png has no label"),
        ("labels.csv", "file,cat,dog\n" + "b.png,1,0\n" * 60 + "c.png,2,0", "line 62: the column cat holds 2"),
        ("metadata.jsonl", '{"file_name": "b.png", "label": 1}\n\n{"file', "line 3 is not a JSON object"),
        ("metadata.jsonl", '{"file_name": "b.png", "label": 1}\n{"file_name": "c.png"}', "line 2: c.png has no label"),
        ("metadata.jsonl", '{"file_name": "b.png", "text": "A dog"}', "no label column. It has file_name, text"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named_by_its_line(name, content, message, tmp_path):
    write(tmp_path, IMAGES | {name: content})
    with pytest.raises(RecipeError, match=message):
        read(tmp_path, splits=["train"])


def test_identities_come_from_json_lines_too(tmp_path):
    rows = lines(*({"file_name": name, "label": label} for name, label in zip(IMAGES, (7, 9, 7), strict=True)))
    write(tmp_path, under("train", IMAGES | {"metadata.jsonl": rows}))
    found = IdentityWalker(None, Findings()).find(tmp_path)["train"]()
    assert [found.classes[label] for label in found.labels] == ["7", "9", "7"]


@pytest.mark.parametrize("start", ["../images", "{root}/images"])
def test_a_path_that_leads_to_a_file_means_that_file_in_every_task(start, tmp_path):
    rows = [f"{start.format(root=tmp_path)}/{name},{label}" for name, label in zip(IMAGES, LABELS, strict=True)]
    write(tmp_path, under("images", IMAGES) | {"lists/labels.csv": "\n".join(["path,label", *rows]), "lists/b.png": 9})
    assert read(tmp_path / "lists", splits=["train"]) == TRAIN
    found = IdentityWalker(None, Findings()).find(tmp_path / "lists")["train"]()
    assert [path.resolve() for path in found.images] == [tmp_path / "images" / name for name in IMAGES]


def test_a_set_that_was_copied_with_its_absolute_paths_is_read_from_the_copy(tmp_path, capsys):
    rows = [f"{tmp_path}/slow/{name},{label}" for name, label in zip(IMAGES, LABELS, strict=True)]
    write(tmp_path / "slow", IMAGES | {"labels.csv": "\n".join(["path,label", *rows])})
    shutil.copytree(tmp_path / "slow", tmp_path / "fast")
    assert read(tmp_path / "fast", splits=["train"]) == TRAIN
    assert capsys.readouterr().out == ""


def test_an_outside_image_is_not_both_trained_on_and_scored(tmp_path):
    write(tmp_path, under("images", IMAGES) | {"a/labels.csv": "../images/b.png,dog\n../images/c.png,cat"})
    write(tmp_path, {"b/labels.csv": f"{tmp_path}/images/b.png,dog"})
    with pytest.raises(RecipeError, match=r"b\.png is in both train and val"):
        read(tmp_path / "a", val_root=str(tmp_path / "b"))
