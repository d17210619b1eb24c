"""A drawn table is written in each layout and format that can hold it, and the same table is read back."""

import csv
import json
import random
from typing import NamedTuple

import pandas as pd
import pytest

from lightning_recipes import check, pack
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.classification.layouts.walker import ClassificationSplits
from lightning_recipes.reid.config import ReidDataConfig
from lightning_recipes.reid.layouts.walker import ReidSplits
from lightning_recipes.super_resolution.config import SuperResolutionDataConfig
from lightning_recipes.super_resolution.layouts.walker import SuperResolutionSplits
from support.layouts import grey, write
from support.shards import embedded, hub_dataset, image_record, write_rec, write_tar

WORDS = ["cat", "sea lion", "été", "007", "NA", "a,b", "x-1", "Größe 2", "3", "日本"]
TITLES = {"image": ["shot", "Scan File"], "label": ["dx", "What Is It"], "split": ["fold", "Use"], "camera": ["lens"]}
TASKS = {
    "classes": (ClassificationSplits, ClassificationDataConfig, "demo_classify"),
    "tags": (ClassificationSplits, ClassificationDataConfig, "demo_classify"),
    "identities": (ReidSplits, ReidDataConfig, "demo_reid"),
    "pairs": (SuperResolutionSplits, SuperResolutionDataConfig, "demo_sr"),
}


class Row(NamedTuple):
    image: int
    """The grey of the image. A pair's input is 100 brighter."""
    label: str | tuple[str, ...]
    split: str
    group: str
    camera: int | None


class Drawn:
    """A table, with the titles and names that its files are to have."""

    def __init__(self, task, seed, root):
        self.task, self.root, self.rows = task, root, []
        self.random = draw = random.Random(f"{task} {seed}")
        splits = ["train", *draw.sample(["val", "test"], draw.randint(0, 2))]
        words, greys = draw.sample(WORDS, 6), iter(draw.sample(range(100), 100))
        for place, split in enumerate(splits):
            for word in words[2 * place : 2 * place + 2] if task == "identities" else words[:3]:
                for _ in range(draw.randint(2, 4)):
                    tags = tuple(sorted({word, *draw.sample(words[:3], draw.randint(0, 2))}))
                    label = {"tags": tags, "pairs": ""}.get(task, word)
                    camera = draw.randint(1, 12) if task == "identities" else None
                    group = f"day{sum(split.encode())}{draw.randint(1, 3)}"
                    self.rows.append(Row(next(greys), label, split, group, camera))
        draw.shuffle(self.rows)
        self.splits = splits
        roles = [role for role in TITLES if role != "camera" or task == "identities"]
        self.titles = {role: draw.choice(TITLES[role]) for role in roles}
        self.keys = {f"{role}_column": title for role, title in self.titles.items()} | {"group_by": "patient"}
        self.pattern = draw.choice(["img/{}.png", "{}.png", "a b/c/shot {}.png"])

    def write(self, name, partner=None):
        """Writes each row's image, and for a pair its input."""
        side = 32 if partner else 8
        write(self.root, {name(row): (row.image, side) for row in self.rows})
        write(self.root, {partner(row): (row.image + 100, 16) for row in self.rows if partner})

    def name(self, row):
        return self.pattern.format(row.image)

    def records(self, tags=list, start=""):
        """Writes the images, and returns a dict for each row."""
        is_pair, records = self.task == "pairs", []
        self.write(self.name, is_pair and (lambda row: self.pattern.format(f"{row.image}in")))
        for row in self.rows:
            image = self.pattern.format(f"{row.image}in") if is_pair else self.name(row)
            label = start + self.name(row) if is_pair else tags(row.label) if self.task == "tags" else row.label
            cells = {"image": start + image, "label": label, "split": row.split, "camera": row.camera}
            record = [(title, cells[role]) for role, title in self.titles.items()]
            records.append(dict(sorted([*record, ("patient", row.group), ("age", row.image % 7)])))
        return records

    def stored(self):
        """Yields each record without its path, and the image's file."""
        for record in self.records():
            path = self.root / record.pop(self.titles["image"])
            yield record, path

    def without(self, *fields):
        empty = {"group": "", "camera": None}
        return [row._replace(**{name: empty[name] for name in fields}) for row in self.rows]


def with_bars(tags):
    return "|".join(tags) + "|"


def write_csv(path, records, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(records)


def separated(separator):
    def layout(table):
        write_csv(path := table.root / "sheet.csv", table.records(with_bars), separator)
        return table.random.choice([path, table.root]), table.keys, table.rows

    return layout


def json_lines(table):
    write(table.root, {"rows.jsonl": "\n".join(map(json.dumps, table.records()))})
    return table.root, table.keys, table.rows


def json_list(table):
    write(table.root, {"annotations/rows.json": json.dumps(table.records())})
    return table.root, table.keys, table.rows


def parquet_table(table):
    pd.DataFrame(table.records()).to_parquet(table.root / "rows.parquet")
    return table.root / "rows.parquet", table.keys, table.rows


def data_frame(table):
    return pd.DataFrame(table.records(start=f"{table.root}/")), table.keys, table.rows


def sidecars(table):
    write(table.root, {path.with_suffix(".json"): json.dumps(record) for record, path in table.stored()})
    return table.root, table.keys | {"image_column": None}, table.rows


def file_for_each_split(table):
    records = table.records(with_bars)
    splits = [record.pop(table.titles["split"]) for record in records]
    for split in table.splits:
        own = [record for record, each in zip(records, splits, strict=True) if each == split]
        write_csv(table.root / f"{split}.csv", own)
    return table.root, table.keys | {"split_column": None}, table.rows


def column_for_each_tag(table):
    records, tags = table.records(), sorted({tag for row in table.rows for tag in row.label})
    for record in records:
        own = record.pop(table.titles["label"])
        record |= {tag: int(tag in own) for tag in tags}
    write_csv(table.root / "sheet.csv", records)
    return table.root, table.keys | {"label_column": tags}, table.rows


def webdataset(table):
    members = {}
    for key, (record, path) in enumerate(table.stored()):
        members |= {f"{key}.png": path.read_bytes(), f"{key}.json": json.dumps(record).encode()}
    shuffled = dict(table.random.sample(list(members.items()), len(members)))
    write_tar(table.root / "shards/0.tar", table.random.choice([members, shuffled]))
    return table.root / "shards", table.keys | {"image_column": None}, table.rows


def hub(table):
    records, paths = zip(*table.stored(), strict=True)
    return hub_dataset(embedded(paths), **{title: [record[title] for record in records] for title in records[0]})


def parquet_shards(table):
    hub(table).to_parquet(table.root / "shards/0.parquet")
    return table.root / "shards", table.keys | {"image_column": None}, table.rows


def arrow(table):
    hub(table).save_to_disk(table.root / "shards")
    return table.root / "shards", table.keys | {"image_column": None}, table.rows


def dataset(table):
    return hub(table), table.keys | {"image_column": None}, table.rows


def recordio(table):
    table.write(table.name)
    names = sorted({row.label for row in table.rows})
    for split in table.splits:
        own = [row for row in table.rows if row.split == split]
        images = [((table.root / table.name(row)).read_bytes(), names.index(row.label)) for row in own]
        write_rec(
            table.root / f"shards/{split}.rec", {key: image_record(*each, key) for key, each in enumerate(images)}
        )
    write(table.root, {"shards/classes.txt": "\n".join(names)})
    return table.root / "shards", {}, table.without("group", "camera")


def folders(table):
    wrapper = table.random.choice(["", "archive/"])
    if table.task == "tags":  # In a folder's name, a comma parts tags.
        table.rows = [row._replace(label=tuple(tag.replace(",", "-") for tag in row.label)) for row in table.rows]
    for row in table.rows:
        labels = row.label if table.task == "tags" else [row.label]
        write(table.root, {f"{wrapper}{row.split}/{label}/{row.group}/{row.image}.png": row.image for label in labels})
    return (
        table.root,
        {"group_by": "folder" if table.task == "classes" else False},
        table.without("camera", *["group"] * (table.task != "classes")),
    )


def pattern(table):
    parts = ["{label}", "{split}", "p_{group}", *["cam{camera}"] * (table.task == "identities")]
    form = "/".join(table.random.sample(parts, len(parts)))
    label = with_bars if table.task == "tags" else str
    table.write(lambda row: f"{form}/{row.image}.png".format(**row._asdict() | {"label": label(row.label)}))
    return table.root, {"pattern": f"{form}/*"}, table.rows


def market_names(table):
    numbers = {label: f"{at + 1:04d}" for at, label in enumerate(sorted({row.label for row in table.rows}))}
    table.write(lambda row: f"{row.split}/{numbers[row.label]}_c{row.camera}s1_{row.image}.png")
    return table.root, {}, [row._replace(label=numbers[row.label]) for row in table.without("group")]


def paired(clean, degraded, **keys):
    def layout(table):
        table.write(lambda row: clean.format(**row._asdict()), lambda row: degraded.format(**row._asdict()))
        return table.root, keys, table.rows if "pattern" in keys else table.without("group")

    return layout


def packed(table):
    root, keys, rows = json_lines(table)
    keys |= {"task": "reid" if table.task == "identities" else "classification", "workers": 0}
    return pack(root, table.root.with_name("pack"), keys), {"group_by": "patient"}, rows


def output_of_check(table):
    root, keys, rows = json_lines(table)
    keys = {f"data.{key}": value for key, value in keys.items()} | {"trainer.limit_val_batches": 0}
    keys |= {"data.multi_label": True} if table.task == "tags" else {}
    check(TASKS[table.task][2], {"data.root": root, **keys}, output=(output := root.with_name("table.csv")))
    return output, {"group_by": "group"}, rows


TABLES = {f"csv with {mark!r}": separated(mark) for mark in ",;\t| "} | {
    layout.__name__: layout
    for layout in (json_lines, json_list, parquet_table, data_frame, sidecars, file_for_each_split, output_of_check)
}
LABELLED = TABLES | {
    layout.__name__: layout for layout in (folders, pattern, webdataset, parquet_shards, arrow, dataset, packed)
}
LAYOUTS = {
    "classes": LABELLED | {"recordio": recordio},
    "tags": LABELLED | {"column_for_each_tag": column_for_each_tag},
    "identities": LABELLED | {"recordio": recordio, "market_names": market_names},
    "pairs": TABLES
    | {
        "HR and LR": paired("{split}/HR/{image}.png", "{split}/LR/X2/{image}x2.png"),
        "DIV2K": paired("DIV2K_{split}_HR/{image}.png", "DIV2K_{split}_LR_bicubic/X2/{image}x2.png"),
        "one folder": paired("{split}/{image}_HR.png", "{split}/{image}_LR2.png"),
        "pair_names": paired("{split}/{image}/GT_1.png", "{split}/{image}/NOISY_1.png", pair_names=["NOISY", "GT"]),
        "pair_names and a pattern": paired(
            "{group}/sharp/{image}-{split}.png",
            "{group}/blur/{image}-{split}.png",
            pair_names=["blur", "sharp"],
            pattern="{group}/*/*-{split}.png",
        ),
    },
}


def read_back(task, root, keys):
    splits_type, config_type, _ = TASKS[task]
    is_path = hasattr(root, "is_dir")
    source = splits_type(
        config_type(root=root if is_path else None, **keys, **{"multi_label": True} if task == "tags" else {})
    )
    source.datasets = None if is_path else {"train": root}
    sets, rows = source.read_given(), []
    for split, found in sets.items():
        for at, (label, group) in enumerate(zip(found.label_names(), found.group_names(), strict=True)):
            image = grey(found.images, at)
            assert task != "pairs" or grey(found.inputs, at) == image + 100
            camera = None if found.cameras is None else found.cameras[at]
            rows.append(Row(image, tuple(label.split("|")) if task == "tags" else label, split, group, camera))
    return sorted(rows), source.findings.lines()


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize(("task", "layout"), [(task, layout) for task in LAYOUTS for layout in LAYOUTS[task]])
def test_the_table_that_was_written_is_read_back(task, layout, seeds, tmp_path):
    for seed in seeds:
        root, keys, rows = LAYOUTS[task][layout](Drawn(task, seed, tmp_path / str(seed) / "data"))
        assert read_back(task, root, keys) == (sorted(rows), []), f"seed {seed}"
