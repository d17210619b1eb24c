"""Each fix that a message about data suggests is taken from the message, typed as it stands, and works."""

import ast
import io
import json
import re
import shlex
import tarfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import lmdb
import numpy as np
import pytest
from PIL import Image

import lightning_recipes
from lightning_recipes import RecipeError, check, load_recipe
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.data.formats.databases import write_record
from lightning_recipes.data.scanning import conversion_losses
from lightning_recipes.schema.tasks import find_task
from support.layouts import grey, write
from support.shards import hub_dataset


class Case(NamedTuple):
    files: dict
    fixes: dict[str, str]
    """The words before each suggestion, and what is read with it. After ` = ` stands a value that the user supplies."""
    keys: str = ""
    recipe: str = "demo_classify"


def images(*patterns, count=2):
    return {pattern.format(n): 10 * at + n for at, pattern in enumerate(patterns) for n in range(count)}


def pairs(clean, degraded, side=16, count=2):
    inputs = {degraded.format(n): (100 + n, side) for n in range(count)}
    return {clean.format(n): (n, 32) for n in range(count)} | inputs


def sheet(name, header, *rows):
    return {name: "\n".join([header, *rows])}


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            content = encoded(Image.new("L", (8, 8), content)) if isinstance(content, int) else content.encode()
            (header := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def shard(**members):
    """Four samples, each with an image and these further members."""
    texts = {f"{n}.{kind}": values[n] for n in range(4) for kind, values in members.items()}
    return tar(dict(sorted((images("{}.png", count=4) | texts).items())))


def fields(**columns):
    return [json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def parquet(**columns):
    def content():
        cells = [{"bytes": encoded(Image.new("L", (8, 8), n)), "path": None} for n in range(4)]
        hub_dataset(cells, **columns).to_parquet(file := io.BytesIO())
        return file.getvalue()

    return content


def noise(seed):
    return encoded(
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8), dtype=np.uint8)).resize((32, 32))
    )


KINDS, PETS, FLAT = ["cat", "cat", "dog", "dog"], images("cat/c{}.png", "dog/d{}.png"), images("{}.png", count=4)
ROWS, BOTH = [f"{n}.png,{kind}" for n, kind in enumerate(KINDS)], "train: cat 2, dog 2"
HELD, SPLIT = "train: cat 1, dog 1; val: cat 1, dog 1", f"{BOTH}; val: cat 2, dog 2"
VALIDATES, PEOPLE = "trainer.limit_val_batches=1.0", "train: 1 2, 2 2"
TAGGED = FLAT | sheet("a.csv", "path,sea,sun", "0.png,1,0", "1.png,0,1", "2.png,-1,1", "3.png,1,1")
VISITS = images(
    *(f"{kind}/p{person}/{kind}{person}{{}}.png" for kind in ("cat", "dog") for person in range(5)), count=5
)
OTHER = {f"../other/{name}": value + 50 for name, value in PETS.items()}
CASES = {
    # Folders
    "labels in the names": Case(images("cat.{}.png", "dog.{}.png"), {"as cat.1.jpg does, add": BOTH}),
    "splits in the classes": Case(
        images("cat/train/{}.png", "cat/val/{}.png", "dog/train/{}.png", "dog/val/{}.png"),
        {"If those folders are the classes, add": SPLIT},
    ),
    "two training folders": Case(
        images("train/cat/{}.png", "training/dog/{}.png"), {"To read them as one set, add": BOTH}
    ),
    "other words for splits": Case(
        PETS | sheet("labels.csv", "path,label,split", *(f"{name},{name[:3]},{name[-5]}" for name in PETS)),
        {"To ignore the column, add": BOTH},
    ),
    "a class called test": Case(
        PETS | images("test/{}.png"), {"like the folders beside it, add": "train: cat 2, dog 2, test 2"}
    ),
    "an empty class": Case(PETS | {"fox/Thumbs.db": ""}, {"If that is right, add": BOTH}),
    "one class": Case(images("all/cat/{}.png", "all/dog/{}.png"), {"make it the root with": BOTH}),
    "folds above the classes": Case(
        images("a/cat/{}.png", "a/dog/{}.png", "b/cat/{}.png", "b/dog/{}.png", count=1), {"If they are, add": BOTH}
    ),
    "folders named as parts": Case(
        images("part_1/cat-{}.png", "part_2/dog-{}.png"), {"have the label with": f"{BOTH} = '*/{{label}}-*'"}
    ),
    "a class for no label": Case(PETS | images("no label/{}.png"), {"To leave it out, add": BOTH}),
    "masks": Case(PETS | images("cat/c{}_mask.png"), {"To leave them out, add": BOTH}),
    "mask folders": Case(
        images("cat/images/{}.jpg", "cat/masks/{}.png", "dog/images/{}.jpg", "dog/masks/{}.png"),
        {"To leave them out, add": BOTH},
    ),
    "masks in another format": Case(
        images("cat/{}.jpg", "cat/{}.png", "dog/{}.jpg", "dog/{}.png"), {"To leave them out, add": BOTH}
    ),
    "ten bits": Case(
        {name: encoded(Image.fromarray(np.uint16([[n, 1000]]))) for name, n in PETS.items()},
        {"black and white, as in": BOTH},
    ),
    # Tables
    "two label files": Case(
        FLAT | sheet("a.csv", "path,label", *ROWS) | sheet("b.csv", "path,label", *ROWS), {"Name one file, as in": BOTH}
    ),
    "no path column": Case(
        FLAT | sheet("a.csv", "key,label,age", *(row.replace(".png", "") + ",3" for row in ROWS)),
        {"names the images, as in": BOTH},
    ),
    "no label column": Case(
        FLAT | sheet("a.csv", "path,dx,age", *(f"{row},3" for row in ROWS)), {"column of labels, as in": BOTH}
    ),
    "two label columns": Case(
        FLAT | sheet("a.csv", "path,label,class", *(f"{row},x" for row in ROWS[1:]), "0.png,cat,cat"),
        {"Pick one, as in": BOTH},
    ),
    "a list of paths": Case(PETS | {"a.txt": "\n".join(PETS)}, {"are the labels, add": BOTH}, "data.root=data/a.txt"),
    "tags in a cell": Case(
        FLAT | sheet("a.csv", "path,label", "0.png,sea", "1.png,sun", "2.png,sea sun", "3.png,sun"),
        {"each label by itself, add": "train: sea 1, sea|sun 1, sun 2"},
    ),
    "a row for each tag": Case(
        FLAT | sheet("a.csv", "path,label", *ROWS, "0.png,dog"),
        {"may have several labels, add": "train: cat 1, cat|dog 1, dog 2"},
    ),
    "minus one": Case(
        TAGGED,
        {
            "Say what it means with": "train: sea 1, sea|sun 1, sun 2",
            "minus_one=absent,": "train: sea 1, sea|sun 2, sun 1",
            "minus_one=present or": "train: sea 1, sea|sun 1, sun 1",
        },
        "data.label_column=[sea,sun]",
    ),
    "predictions as labels": Case(
        PETS | sheet("labels.csv", "path,label,score", *(f"{name},{name[-5]},0.9" for name in PETS)),
        {"To read the folders, add": BOTH},
    ),
    # Tables that were not used
    "an unused table": Case(
        images("a/{}.png", "b/1{}.png")
        | sheet("truth.csv", "file,class", "0.png,cat", "1.png,dog", "10.png,cat", "11.png,dog"),
        {"To use the labels there, add": BOTH, "are right, say so with": "train: a 2, b 2"},
    ),
    "a table beside the root": Case(
        images("a/{}.png", "b/1{}.png")
        | sheet("../truth.csv", "file,class", "0.png,cat", "1.png,dog", "10.png,cat", "11.png,dog"),
        {"To use the labels there, add": BOTH},
    ),
    "sidecars in storage folders": Case(
        images("00000/{}.png", "00001/{}.png")
        | {f"0000{at}/{n}.json": json.dumps({"label": KINDS[2 * n], "width": 8}) for at in (0, 1) for n in (0, 1)},
        {"To use the labels there, add": BOTH},
    ),
    "a table with groups, and parts": Case(
        images("x_part_1/i{}.png", "x_part_2/j{}.png")
        | sheet("x.csv", "lesion_id,image_id,dx,age", "l1,i0,cat,1", "l2,i1,dog,2", "l1,j0,cat,3", "l3,j1,dog,4"),
        {"To use the labels there, add": BOTH},
    ),
    "a column for each finding": Case(
        images("train/patient1/{}.png", "train/patient2/{}.png")
        | sheet(
            "train.csv",
            "Path,Age,No Finding,Edema",
            *(f"X/train/patient{p}/{n}.png,{p}{n},{'1.0,1.0' if n else ',1.0'}" for p in (1, 2) for n in (0, 1)),
        ),
        {"To use the labels there, add": "train: Edema 2, Edema|No Finding 2"},
    ),
    "lists of products": Case(
        images("bike/a{}.png", "mug/b{}.png", "fan/c{}.png", "lamp/d{}.png")
        | sheet("X_train.txt", "class_id path", "1 bike/a0.png", "2 bike/a1.png", "1 mug/b0.png", "2 mug/b1.png")
        | sheet("X_test.txt", "class_id path", "3 fan/c0.png", "4 fan/c1.png", "3 lamp/d0.png", "4 lamp/d1.png"),
        {"To use the labels there, add": f"{PEOPLE}; test: 3 2, 4 2"},
        recipe="demo_reid",
    ),
    "a list with no header": Case(
        images("faces/{}.png", count=4) | {"who.txt": "0.png 1\n1.png 1\n2.png 2\n3.png 2"},
        {"To use the labels there, add": PEOPLE},
        recipe="demo_reid",
    ),
    "lists of the splits": Case(
        images("images/cat/c{}.png", "images/dog/d{}.png")
        | {"meta/train.txt": "cat/c0\ndog/d0", "meta/test.txt": "cat/c1\ndog/d1"},
        {"To keep to its split, add": "train: cat 1, dog 1; test: cat 1, dog 1"},
    ),
    "lists of the splits beside the root": Case(
        PETS | {"../train.txt": "cat/c0.png\ndog/d0.png", "../val.txt": "cat/c1.png\ndog/d1.png"},
        {"To keep to its split, add": HELD},
    ),
    "a column of splits": Case(
        PETS | sheet("parts.csv", "path,split", *(f"{name},{'val' if '1' in name else 'train'}" for name in PETS)),
        {"To keep to its split, add": HELD},
    ),
    # Groups and splits
    "a table of groups": Case(
        PETS | sheet("who.csv", "path,patient", *(f"{name},p{name[-5]}" for name in PETS)),
        {"If they are groups, add": HELD, "are independent, set": HELD},
        VALIDATES,
    ),
    "folders of patients": Case(
        VISITS, {"will be too high: set": "train: cat 20, dog 20; val: cat 5, dog 5"}, VALIDATES
    ),
    "near-copies": Case(
        {
            f"{kind}/{kind}{n}-{c}.png": noise(n + len(kind)) + bytes(c)
            for kind in ("ox", "giraffe")
            for n in range(5)
            for c in range(5)
        },
        {"Name what they share with": "train: giraffe 20, ox 20; val: giraffe 5, ox 5 = \"'([a-z]+.)-'\""},
        VALIDATES,
    ),
    "too few to hold out": Case(
        images("cat/{}.png", "dog/{}.png", count=1) | OTHER,
        {
            "set. Name one with": "train: cat 1, dog 1; val: cat 2, dog 2",
            "train without one with": "train: cat 1, dog 1",
        },
        VALIDATES,
    ),
    # Shards
    "an archive of folders": Case({"a.tar": tar(PETS)}, {"unpack it, or add": BOTH}),
    "a field of another name": Case({"a.tar": shard(json=fields(dx=KINDS))}, {"of NAME.json, and": f"{BOTH} = dx"}),
    "two label fields": Case(
        {"a.tar": shard(json=fields(category=KINDS, target=[1, 2, 3, 4]))}, {"Name one of those, as in": BOTH}
    ),
    "labels in two places": Case(
        {"0.tar": shard(txt=KINDS, dx=KINDS), "1.tar": shard(cls="0011", dx=KINDS)},
        {". Name one with": "train: cat 4, dog 4 = dx"},
    ),
    "captions": Case(
        {"a.tar": shard(txt=[f"a photo of a {n} pet" for n in range(4)], dx=KINDS)},
        {"Name others with": f"{BOTH} = dx"},
    ),
    "lists in a shard": Case(
        {"a.tar": shard(json=fields(label=[["a", "b"], ["a"], ["b"], ["b"]]))},
        {"For tags, add": "train: a 1, a|b 1, b 2"},
    ),
    "lists of identities": Case(
        {"a.tar": shard(json=fields(label=[["a", "b"]] * 4, who=[1, 1, 2, 2]))},
        {"Name another column with": f"{PEOPLE} = who"},
        recipe="demo_reid",
    ),
    "a column of another name": Case({"a.parquet": parquet(dx=KINDS)}, {"holds them, name it with": f"{BOTH} = dx"}),
    "a split of the hub's own": Case(
        {"train-0.tar": shard(txt=KINDS), "test_corrupt-0.tar": shard(txt=KINDS), "test-0.tar": shard(txt="aaaa")},
        {"To score them, add": f"{BOTH}; test: cat 2, dog 2"},
    ),
    # Re-identification
    "identities in the names": Case(
        images("1_{}.png", "2_{}.png"), {"names have it, as in": PEOPLE}, recipe="demo_reid"
    ),
    "a stray name": Case(
        images("bounding_box_train/1_c{}.png", "bounding_box_train/2_c{}.png") | {"bounding_box_train/x.png": 99},
        {"To go on without it, add": PEOPLE},
        recipe="demo_reid",
    ),
    "too few identities": Case(
        images("1/{}.png", "2/{}.png") | OTHER,
        {"Add data, name": f"{PEOPLE}; val: cat 2, dog 2 = other", "without scores with": PEOPLE},
        VALIDATES,
        "demo_reid",
    ),
    # Restoration
    **{
        f"pairs as {degraded}": Case(
            pairs(clean, degraded, side) | more,
            {"the input first, add": "train: paired 2", "If none is an input, set": f"train: clean {4 + len(more)}"},
            recipe="demo_sr",
        )
        for clean, degraded, side, more in [
            ("{}/GT_SRGB.png", "{}/NOISY_SRGB.png", 32, {}),
            ("high/{}.png", "low/{}.png", 16, {}),
            ("{}.png", "{}_noisy.png", 32, {}),
        ]
    },
    "inputs of another name": Case(
        pairs("HR/{}.png", "LR_real/{}.png"),
        {"as the inputs, add": "train: paired 2", "made by bicubic, set": "train: clean 2"},
        recipe="demo_sr",
    ),
    "inputs in a folder of any name": Case(
        pairs("GT/{}.png", "hazy/{}.png"), {"If it holds the inputs, add": "train: paired 2"}, recipe="demo_sr"
    ),
    "a folder of clean images beside others": Case(
        pairs("clear/{}.png", "hazy/{}_1_0.8.png"), {"If it is one, set": "train: clean 4"}, recipe="demo_sr"
    ),
    "two training folders of pairs": Case(
        pairs("train_sharp/{}.png", "train_blur/{}.png") | pairs("val_sharp/v{}.png", "val_blur/v{}.png"),
        {"pair them with": "train: paired 2; val: paired 2 = [blur,sharp]"},
        VALIDATES,
        "demo_sr",
    ),
    "two sets of clean images": Case(
        pairs("a_HR/{}.png", "b_HR/{}.png", 32), {"Name one set, as in": "train: clean 2"}, recipe="demo_sr"
    ),
    "inputs among the albums": Case(
        pairs("album/a{}.png", "more/LR/b1{}.png"), {"side by side, or add": "train: clean 2"}, recipe="demo_sr"
    ),
    **{
        f"another scale as {degraded}": Case(pairs(clean, degraded, 8), {words: "train: paired 2"}, recipe="demo_sr")
        for clean, degraded, words in [
            ("HR/{}.png", "LR/X4/{}.png", "For those it has, set"),
            ("{}_HR.png", "{}_LR4.png", "For those it has, set"),
            ("HR/{}.png", "LR/{}.png", "For that ratio, set"),
        ]
    },
    "a small image": Case(
        {"a.png": (1, 32), "b.png": (2, 4)}, {"leave such images out, set": "train: clean 1"}, recipe="demo_sr"
    ),
}
OWN_TESTS = ["If they are not, set", "Name one with", "when training with", "name it as"]
OWN_TESTS += ["say nothing of new identities.", "If they are the same, add"]
"""The words before the fixes that the last tests here try, or those of closed sets in `reid/test_data.py`."""
NO_FIXES = [
    "has no effect with",
    "held out{} with",
    "different groups of",
    "Is",
    "make that",
    "data.folds and",
    "Note    ",
]
START = {
    "demo_classify": [],
    "demo_reid": ["data.batch_size=4", "data.images_per_identity=2"],
    "demo_sr": ["data.patch_size=4"],
}
KEY = r"(?:'(?:data|trainer)\.[^']*'|(?:data|trainer)\.\S*[^\s.,])"


def read(recipe, keys, capsys):
    """Returns all that is said of the data, the problems alone, and the labels in each set."""
    config = load_recipe(recipe, ["data.root=data", "trainer.limit_val_batches=0", *START[recipe], *keys])
    task = find_task(config.task)(config)
    inventory, sets = task.inventory(task.initial_spec()), []
    for name, found in inventory.tables.items():
        labels = found.label_names()
        if recipe == "demo_sr":
            gaps = (found.inputs and grey(found.inputs, at) - grey(found.images, at) for at in range(len(found)))
            labels = [{None: "clean", 100: "paired"}.get(gap, "wrong") for gap in gaps]
        sets.append(f"{name}: " + ", ".join(f"{label} {count}" for label, count in sorted(Counter(labels).items())))
    problems = inventory.problems
    for each in inventory.images.values():
        problems += conversion_losses(each, task.initial_spec().pixel_range)
    return [*problems, *capsys.readouterr().out.splitlines()], problems, "; ".join(sets)


def suggested(words, lines, value):
    found = [match[1] for line in lines if (match := re.search(rf"{re.escape(words)} ({KEY}(?: {KEY})*)", line))]
    assert found, lines
    return shlex.split(found[0].replace("=DIR", "=other") + f"={value}" * bool(value))


@pytest.mark.parametrize("name", CASES)
def test_the_suggested_keys_give_the_right_samples_and_leave_no_problem(name, tmp_path, capsys):
    files, fixes, keys, recipe = CASES[name]
    write(tmp_path / "data", {path: content() if callable(content) else content for path, content in files.items()})
    said, _, _ = read(recipe, keys.split(), capsys)
    for words, outcome in fixes.items():
        expected, _, value = outcome.partition(" = ")
        _, problems, sets = read(recipe, [*keys.split(), *suggested(words, said, value)], capsys)
        assert (sets, problems) == (expected, [])


def suggestions():
    """Yields the words before each key that a message in the data package or a task's layouts names."""
    package = Path(lightning_recipes.__file__).parent
    for path in [*package.glob("data/**/*.py"), *package.glob("*/layouts/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in (
            node for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant) and id(node) not in skipped
        ):
            parts = (
                str(part.value)
                if isinstance(part, ast.Constant)
                else "data.KEY"
                if "as_keys" in ast.unparse(part)
                else "{}"
                for part in getattr(node, "values", [node])
            )
            text = "".join(parts)
            yield from (text[: match.start()] for match in re.finditer(r" '?(data|trainer)\.[\w{]", text))


def test_no_suggestion_lacks_a_case():
    known = (*(words for case in CASES.values() for words in case.fixes), *OWN_TESTS, *NO_FIXES)
    assert [words for words in suggestions() if not words.endswith(known)] == []


def keys_in(error, words, value=""):
    return dict(key.removeprefix("data.").split("=") for key in suggested(words, [str(error)], value))


def test_a_lacking_set_can_be_named_or_held_out(tmp_path):
    write(tmp_path / "data", {f"train/{name}": value for name, value in PETS.items()} | OTHER)
    write(tmp_path / "tested", images("train/cat/{}.png", "test/cat/{}.png"))
    trained = ClassificationDataModule("data", splits=["train"])
    with pytest.raises(RecipeError) as no_test:
        trained.test_dataloader()
    with pytest.raises(RecipeError) as no_val:
        ClassificationDataModule("tested", splits=["val"])
    for error, words, split, count in [
        (no_val, "Name one with", "val", 4),
        (no_test, "Name one with", "test", 4),
        (no_test, "when training with", "test", 2),
    ]:
        data = ClassificationDataModule("data", splits=["train", split], **keys_in(error.value, words))
        assert len(data.scored_sets[split][0]) == count


def test_data_without_the_held_out_images_can_be_scored_whole(tmp_path):
    write(tmp_path / "data", images("cat/c{}.png", "dog/d{}.png", count=4))
    trained = ClassificationDataModule("data", test_fraction=0.25, splits=["train", "val", "test"])
    for path in trained.scored_sets["val"][0].files:
        path.unlink()
    score = partial(ClassificationDataModule, "data", splits=["val"], saved_split=trained.facts.split)
    with pytest.raises(RecipeError) as error:
        score()
    assert len(score(**keys_in(error.value, "name it as", "data")).scored_sets["val"][0]) == 6


def test_the_other_order_of_raw_pixels_can_be_set(tmp_path, capsys):
    with lmdb.open(str(tmp_path / "data")) as database, database.begin(write=True) as transaction:
        transaction.put(b"0", write_record(np.uint8([[[1, 2, 3]]]), 0))
    first = ClassificationDataModule("data", splits=["train"]).train_set.files.source(0).tolist()
    data = ClassificationDataModule(
        "data", splits=["train"], **keys_in(capsys.readouterr().out, "If they are not, set")
    )
    assert (first, data.train_set.files.source(0).tolist()) == ([[[1, 2, 3]]], [[[3, 2, 1]]])


def test_the_table_that_check_writes_can_be_edited_and_trained_on(tmp_path):
    write(tmp_path / "data", images("part_1/{}.png", "part_2/{}.png"))
    [problem] = check("demo_classify", {"data.root": "data"}, output="table.csv").problems
    assert "check … output=table.csv" in problem
    header, *rows = (line.split(",") for line in Path("table.csv").read_text().splitlines())
    held = ClassificationDataModule("data").scored_sets["val"][0].files
    assert (header, [Path(row[0]) for row in rows if row[2] == "val"]) == (["path", "label", "split"], list(held))
    assert len(check("demo_classify", {"data.root": "data"}).problems) == 1  # Our own table is no news.
    edited = [
        f"{path},{label.replace('part_1', 'cat').replace('part_2', 'dog')},{split}" for path, label, split in rows
    ]
    write(tmp_path, sheet("table.csv", "path,label,split", *edited))
    found = check("demo_classify", {"data.root": "table.csv"})
    assert (found.problems, found.balance) == ([], {split: {"cat": 1, "dog": 1} for split in ("train", "val")})
