"""Each way of keeping the same images gives the same samples."""

import io
import os
import pickle
import tarfile
import unicodedata

import numpy as np
import pytest
from scipy.io import savemat
from torchvision.datasets import CIFAR10, CIFAR100

from lightning_recipes import RecipeError
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.imagenet import synsets
from support.layouts import read, write

CLASSES = ["n01440764", "n01443537", "n01484850"]
TRAIN = [(number, CLASSES[number % 3]) for number in range(1, 13)]
VAL = [(number, CLASSES[number % 3]) for number in range(21, 27)]


def folders(prefix, rows, inner=""):
    return {f"{prefix}{label}/{inner}{number:03d}.png": number for number, label in rows}


def flat(prefix, rows):
    return {f"{prefix}{number:03d}.png": number for number, _ in rows}


def table(rows, line="{0:03d}.png,{1}", header="path,label\n"):
    return header + "".join(line.format(*row, CLASSES.index(row[1])) + "\n" for row in reversed(rows))


UNLABELLED = [(31, None), (32, None)]
BY_FOLDER = folders("train/", TRAIN)
ILSVRC = {f"val/ILSVRC2012_val_{line:08d}.JPEG": number for line, (number, _) in enumerate(VAL, 1)}
SOLUTION = "ImageId,PredictionString\n" + "".join(
    f"ILSVRC2012_val_{line:08d},{label} 1 2 3 4 {label} 5 6 7 8 \n" for line, (_, label) in enumerate(VAL, 1)
)


def devkit(packed):
    """The devkit's numbers are not in the order of the synsets."""
    order, meta, archive = CLASSES[::-1], io.BytesIO(), io.BytesIO()
    savemat(meta, {"synsets": np.array(list(enumerate(order, 1)), [("ILSVRC2012_ID", "i4"), ("WNID", "O")])})
    truth = "".join(f"{order.index(label) + 1}\n" for _, label in VAL).encode()
    parts = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    parts = {f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in parts.items()}
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in parts.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return {"ILSVRC2012_devkit_t12.tar.gz": archive.getvalue()} if packed else parts


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


LAYOUTS = {
    "class folders": BY_FOLDER | folders("val/", VAL),
    "other names": folders("Training/", TRAIN) | folders("VALID/", VAL) | flat("Test/", UNLABELLED),
    "nested": folders("train/", TRAIN, "2024/may/") | folders("validation/", VAL) | flat("test/unknown/", UNLABELLED),
    "splits within names": folders("seg_train/seg_train/", TRAIN) | folders("seg_val/seg_val/", VAL),
    "years": folders("train2017/", TRAIN) | folders("val2017/", VAL),
    "unpacked into a folder": under("pets/", BY_FOLDER | folders("val/", VAL)) | {"__MACOSX/pets/._a.png": "junk"},
    "classes beside val": folders("", TRAIN) | folders("val/", VAL),
    "lists that are not labels": BY_FOLDER
    | folders("val/", VAL)
    | {"train.txt": table(TRAIN, "{1}/{0:03d}.png", ""), "labels.txt": "\n".join(CLASSES), "README.txt": "Hello"},
    "a file for each folder": flat("train/", TRAIN)
    | flat("val/", VAL)
    | flat("test/", UNLABELLED)
    | {"train.csv": table(TRAIN), "val.csv": table(VAL), "test.csv": "path\n031.png\n032.png\n"},
    "a file in each folder": flat("train/", TRAIN)
    | flat("val/", VAL)
    | {"train/metadata.csv": table(TRAIN, header="file_name,label\n"), "val/labels.csv": table(VAL)},
    "two files for one folder": flat("images/", TRAIN + VAL) | {"train.csv": table(TRAIN), "Valid.CSV": table(VAL)},
    "two files for the train folder": flat("train_images/", TRAIN + VAL)
    | {"train.csv": table(TRAIN), "val_labels.csv": table(VAL, r"C:\me\train_images\{0:03d}.PNG,{1}")},
    "one file for two folders": flat("train/", TRAIN)
    | flat("val/", VAL)
    | {"test/001.png": 31, "labels.csv": table(TRAIN + VAL, "{0:03d},{1}", "id,breed\n"), "sample_submission.csv": ""},
    "a split column": flat("", TRAIN + VAL)
    | {"photos.csv": table(TRAIN, "{0:03d}.png,{1},Train", "file,class,set\n") + table(VAL, "{0:03d}.png,{1},val", "")},
    "caffe": BY_FOLDER | flat("val/", VAL) | {"val.txt": table(VAL, "{0:03d}.png {2}", "")},
    "caffe with train.txt": BY_FOLDER
    | flat("val/", VAL)
    | {"train.txt": table(TRAIN, "{1}/{0:03d}.png 7{2}", ""), "val.txt": table(VAL, "{0:03d}.png 7{2}", "")},
    "tiny imagenet": folders("train/", TRAIN, "images/")
    | flat("val/images/", VAL)
    | flat("test/images/", UNLABELLED)
    | {"val/val_annotations.txt": table(VAL, "{0:03d}.png\t{1}\t0\t9\t63\t62", ""), "wnids.txt": "\n".join(CLASSES)}
    | {f"train/{CLASSES[0]}/{CLASSES[0]}_boxes.txt": "003.png\t0\t0\t9\t9", "words.txt": "n01440764\ttench"},
    "devkit": BY_FOLDER | ILSVRC | devkit(packed=False),
    "packed devkit": BY_FOLDER | ILSVRC | devkit(packed=True),
    "kaggle's imagenet": under("ILSVRC/Data/CLS-LOC/", BY_FOLDER | ILSVRC) | {"LOC_val_solution.csv": SOLUTION},
}


def by_class(rows):
    return sorted(rows, key=lambda row: row[::-1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_samples_and_says_nothing(layout, tmp_path, capsys):
    write(tmp_path, LAYOUTS[layout])
    assert read(tmp_path) == {"train": by_class(TRAIN), "val": by_class(VAL)}
    assert read(tmp_path, splits=["val"]) == {"val": by_class(VAL)}
    said = capsys.readouterr().out
    assert "positions from 0 in n01440764" in said if layout == "caffe" else said == ""
    with pytest.raises(RecipeError, match="has no test set with labels"):
        read(tmp_path, splits=["test"])


@pytest.mark.parametrize("layout", ["class folders", "a file for each folder", "tiny imagenet", "devkit", "caffe"])
def test_a_validation_folder_can_be_named_alone(layout, tmp_path):
    write(tmp_path, LAYOUTS[layout])
    assert read(None, val_root=tmp_path / "val", splits=["val"], classes=CLASSES) == {"val": by_class(VAL)}


UNSPLIT = {
    "train alone": BY_FOLDER,
    "kaggle": flat("train/", TRAIN) | {"test/001.png": 31, "labels.csv": table(TRAIN, "{0:03d},{1}", "id,breed\n")},
    "kaggle with train.csv": flat("train_images/", TRAIN)
    | flat("test_images/", UNLABELLED)
    | {"train.csv": table(TRAIN, "{0:03d},{1}", "image_id,label\n"), "test.csv": "image_id,label\n031,\n032,\n"},
    "images and labels.csv": flat("images/", TRAIN) | {"labels.csv": table(TRAIN)},
    "all in one folder": flat("", TRAIN) | {"My photos.csv": table(TRAIN)},
    "a column that is no split": flat("", TRAIN)
    | {"labels.csv": table(TRAIN, "{0:03d},{1},web", "id,label,dataset\n")},
    "a list of classes": folders("", TRAIN) | {"labels.txt": "\n".join(CLASSES)},
}


@pytest.mark.parametrize("layout", UNSPLIT)
def test_data_with_no_splits_is_cut_alike_in_each_layout(layout, tmp_path, capsys):
    write(tmp_path / "reference", folders("", TRAIN))
    write(tmp_path / "data", UNSPLIT[layout])
    assert read(tmp_path / "data") == read(tmp_path / "reference")
    assert capsys.readouterr().out == ""


def test_a_label_file_can_be_the_root(tmp_path):
    write(tmp_path, flat("", TRAIN) | {"old.csv": table(TRAIN[:3]), "new.csv": table(TRAIN)})
    with pytest.raises(RecipeError, match=r"new\.csv, .*old\.csv could each be the label file"):
        read(tmp_path)
    assert read(tmp_path / "new.csv", splits=["train"]) == {"train": by_class(TRAIN)}


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, {"bullet_train/1.png": 1, "test_tube/1.png": 2, "train/1.png": 3})
    assert read(tmp_path, splits=["train"]) == {"train": [(1, "bullet_train"), (2, "test_tube"), (3, "train")]}


def test_caffes_numbers_count_numbered_folders_in_order_of_value(tmp_path):
    write(tmp_path, {f"train/{number}/a.png": number for number in range(1, 12)})
    write(tmp_path, {"val/a.png": 20, "val/b.png": 21, "val.txt": "a.png 0\nb.png 1"})
    assert read(tmp_path)["val"] == [(20, "1"), (21, "2")]


def test_accents_match_however_they_are_stored(tmp_path):
    apart = unicodedata.normalize("NFD", "été")
    write(tmp_path, {f"train/{apart}/1.png": 1, "train/hiver/1.png": 2, f"val/{apart}.png": 3})
    write(tmp_path, {"val.csv": "path;label\nété.png;été".encode("cp1252")})
    assert read(tmp_path)["val"] == [(3, "été")]


def test_caffes_numbers_are_a_pretrained_heads_outputs(tmp_path):
    write(tmp_path, {"val/a.png": 1, "val.txt": "a.png 65"})
    assert read(tmp_path, splits=["val"], imagenet_head=True) == {"val": [(1, list(synsets())[65])]}


PAIR = {"a.png": 1, "b.png": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (PAIR, "holds images but no labels"),
        ({"notes.pdf": ""}, "holds no images"),
        (BY_FOLDER | flat("val/", VAL), "val holds images but no labels"),
        (BY_FOLDER | folders("val/", VAL) | folders("valid/", VAL), "two val folders, val and valid"),
        (BY_FOLDER | {"train/empty/Thumbs.db": ""}, "train/empty holds no images"),
        (BY_FOLDER | {"val/dog/1.png": 40}, "not trained on: dog"),
        (folders("val/", VAL), "has no train set with labels"),
        (folders("photos/", TRAIN), "If its folders are the classes, make it the root"),
        (BY_FOLDER | {"val/a.png": 40, "val.txt": "\na.png 1000"}, "line 2: there is no class 1000"),
        (BY_FOLDER | {"val.csv": table(TRAIN[:1])}, "line 2: train/n01443537/001.png is in train and val"),
        (PAIR | {"labels.csv": "path,label\na.png,x\nb.png,y\nc.png,y"}, "line 4: there is no image c.png"),
        (PAIR | {"labels.csv": "path,label\nc.png,y"}, "No row of .* labels an image"),
        (PAIR | {"labels.csv": "path,label\na.png,x\nb.png,"}, "line 3: b.png has no label"),
        (PAIR | {"labels.csv": "path,label\na.png,x\na.png,y"}, "line 3: a.png is in y here, and in x at .*line 2"),
        (PAIR | {"a.jpg": 3, "labels.csv": "id,label\nb,x\na,y"}, "line 3: a fits a.jpg, a.png"),
        (PAIR | {"labels.csv": "path,label,split\na.png,x,train\nb.png,x,dev"}, "line 3: the split is dev"),
        (PAIR | {"train.csv": "a.png,x\nb.png,y", "test.csv": "b.png,y"}, "b.png is in test here, and in train"),
        ({"images/a.png": 1, "test/b.png": 2, "train.csv": "a,b,c\n1,2,3"}, "has no path column. It has a, b, c"),
        ({"a/train/1.png": 1, "a/test/2.png": 2, "b/train/3.png": 3, "b/test/4.png": 4}, "splits of its own"),
        (PAIR | {"labels.csv": "path,label,partition\na.png,x,0\nb.png,x,1"}, "line 2: the split is 0"),
        (BY_FOLDER | ILSVRC | {"ILSVRC2012_devkit_t12.tar.gz": "cut off"}, "Download it again"),
    ],
)
def test_what_cannot_be_read_is_named(files, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(RecipeError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BY_FOLDER | {"train/stray.png": 40}, "stray.png has no label"),
        (BY_FOLDER | {f"train/{CLASSES[0]}/IMG_1.JXL": ""}, "IMG_1.JXL. Convert them"),
        (BY_FOLDER | {"extra/cat/1.png": 40}, "extra is in no split"),
        (folders("", TRAIN) | {"metadata.csv": table(TRAIN, header="file,text\n")}, "has no label column"),
        (folders("", TRAIN) | {"ham.csv": table(TRAIN)}, "ham.csv, make that the root"),
        (PAIR | {"labels.csv": "id,rust\na,1\nb,0"}, "The column rust of"),
        (folders("", TRAIN) | {"test.txt": table(TRAIN[:2], "{1}/{0:03d}", "")}, "what it lists may be trained on"),
        (folders("", TRAIN) | flat("test/", UNLABELLED), "test is left out. If it is a class"),
        (PAIR | {"c.png": 3, "labels.csv": "a.png,x\nb.png,y"}, "c.png has no label"),
        (PAIR | {"labels.csv": "a.png,cat\nb.png,Cat"}, "line 2: Cat and cat count as two classes"),
    ],
)
def test_what_is_left_out_or_assumed_is_said(files, message, tmp_path, capsys):
    write(tmp_path, files)
    read(tmp_path, splits=["train"])
    assert message in capsys.readouterr().out


def write_cifar(root, kind, protocol):
    generator = np.random.default_rng(0)
    fine = "fine_" if kind is CIFAR100 else ""
    files = {kind.meta["filename"]: {kind.meta["key"]: ["ant", "bee", "cat"]}}
    for name, _ in kind.train_list + kind.test_list:
        files[name] = {"data": generator.integers(256, size=(6, 3072), dtype=np.uint8), f"{fine}labels": [2, 0, 1] * 2}
    write(root / kind.base_folder, {name: pickle.dumps(content, protocol) for name, content in files.items()})


@pytest.mark.parametrize(("kind", "protocol"), [(CIFAR10, 2), (CIFAR10, 4), (CIFAR100, 5)])
def test_cifar_files_read_as_torchvision_reads_them(kind, protocol, tmp_path, monkeypatch):
    write_cifar(tmp_path, kind, protocol)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    data = ClassificationDataModule(tmp_path, image_size=32, crop_ratio=1, test_as_val=True, batch_size=8)
    train, test = kind(tmp_path), kind(tmp_path, train=False)
    assert (data.classes, data.train_set.labels.tolist()) == (train.classes, train.targets)
    assert np.array_equal([data.train_set.files.source(index) for index in range(len(train))], train.data)
    [batch] = data.val_dataloader()[0]
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), test.data)
    assert batch["label"].tolist() == test.targets


def test_cifars_test_set_selects_nothing_unless_asked(tmp_path):
    write_cifar(tmp_path, CIFAR10, 2)
    data = ClassificationDataModule(tmp_path / CIFAR10.base_folder, splits=["train", "val", "test"])
    assert data.summary().startswith("24 train, 6 val, 6 test images")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("content", "message"), [(pickle.dumps({"data": Trap()}), "asks for .*mkdir"), (b"\x80\x02}q", "is damaged")]
)
def test_a_cifar_file_is_data_and_not_code(content, message, tmp_path):
    write_cifar(tmp_path, CIFAR10, 2)
    (tmp_path / CIFAR10.base_folder / "data_batch_3").write_bytes(content)
    with pytest.raises(RecipeError, match=f"data_batch_3 .*{message}|data_batch_3 {message}"):
        ClassificationDataModule(tmp_path)
    assert not (tmp_path / "sprung").exists()
