"""Shards as other people's libraries write them. RecordIO follows the format that dmlc-core's recordio.h describes."""

import io
import struct
import tarfile

from lightning_recipes.data.findings import refuse
from lightning_recipes.data.formats.finding import find_stored
from lightning_recipes.data.table import ReadOptions

MAGIC = struct.pack("<I", 0xCED7230A)


def labelled_files(folder):
    """The class names, and each file with its class's number, in the order in which a folder is read."""
    classes = sorted(path.name for path in folder.iterdir())
    return classes, [(path, classes.index(path.parent.name)) for path in sorted(folder.glob("*/*"))]


def write_wds(pattern, samples, per_shard=10):
    import webdataset

    pattern.parent.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(range(0, len(samples), per_shard)):
        path = str(pattern) % number
        with open(path, "wb") as file, webdataset.TarWriter(file, compress=path.endswith("gz")) as writer:  # noqa: PTH123
            for sample in samples[start : start + per_shard]:
                writer.write(sample)
    return pattern.parent


def write_tar(path, members, style=tarfile.USTAR_FORMAT, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=style) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def hub_dataset(images, **columns):
    """Each further column is a list of values, or a pair of that and its feature."""
    import datasets

    pairs = {name: each if isinstance(each, tuple) else (each, None) for name, each in columns.items()}
    pairs = {"image": (images, datasets.Image()), **pairs}
    table = datasets.Dataset.from_dict({name: values for name, (values, _) in pairs.items()})
    for name, (_, feature) in pairs.items():
        table = table.cast_column(name, feature) if feature else table
    return table


def embedded(paths):
    return [{"bytes": path.read_bytes(), "path": path.name} for path in paths]


def image_record(image, label, number):
    """MXNet's IRHeader and the image. A list of labels follows the header, whose flag counts them."""
    if isinstance(label, list):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, number, 0, *label) + image
    return struct.pack("<IfQQ", 0, label, number, 0) + image


def framed(content):
    cuts = [at for at in range(0, len(content) - 3, 4) if content[at : at + 4] == MAGIC]
    parts = [content[start:end] for start, end in zip([0, *(at + 4 for at in cuts)], [*cuts, None], strict=True)]
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    frames = (MAGIC + struct.pack("<I", flag << 29 | len(part)) + part for flag, part in zip(flags, parts, strict=True))
    return b"".join(frames) + b"\0" * (-len(content) % 4)


def write_rec(path, records, with_idx=True):
    """`records` maps each key to its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    with path.open("wb") as file:
        for key, content in records.items():
            lines.append(f"{key}\t{file.tell()}\n")
            file.write(framed(content))
    if with_idx:
        path.with_suffix(".idx").write_text("".join(lines))
    return path


def face_records(pairs):
    """As insightface writes (image, identity) pairs that are sorted by identity: images, the header, then ranges."""
    records = {key: image_record(image, [label, 1], key) for key, (image, label) in enumerate(pairs, 1)}
    labels, end = [label for _, label in pairs], len(pairs) + 1
    starts = [labels.index(label) + 1 for label in dict.fromkeys(labels)]
    records[0] = image_record(b"", [end, end + len(starts)], 0)
    for key, span in enumerate(zip(starts, [*starts[1:], end], strict=True), end):
        records[key] = image_record(b"", list(span), key)
    return records


def convert(folder, target, kind):
    """A data set of class folders in splits, as `tar`, `tar.gz`, `parquet` or `rec` shards that are sorted by class."""
    target.mkdir(parents=True)
    for split in sorted(path.name for path in folder.iterdir()):
        classes, files = labelled_files(folder / split)
        if kind == "parquet":
            import datasets

            paths, labels = zip(*files, strict=True)
            table = hub_dataset(embedded(paths), label=(list(labels), datasets.ClassLabel(names=classes)))
            for number in range(2):
                table.shard(2, number).to_parquet(target / f"data/{split}-{number:05d}-of-00002.parquet", batch_size=7)
            continue
        (target / "classes.txt").write_text("\n".join(classes))
        if kind == "rec":
            records = {key: image_record(path.read_bytes(), label, key) for key, (path, label) in enumerate(files)}
            write_rec(target / f"{split}.rec", records)
        else:
            samples = [
                {"__key__": f"{p.parent.name}/{p.stem}", p.suffix[1:]: p.read_bytes(), "cls": n} for p, n in files
            ]
            write_wds(target / f"{split}-%04d.{kind}", samples, per_shard=20)
    return target


def read(root, split="train", report=None, multi_label=False, image=None, label=None, kind="label"):
    """Each sample's name, content and class."""
    options = ReadOptions(report or refuse, kind, image, label, multi_label=multi_label)
    found = find_stored(root, options)[split]()
    return [(found.images.name(at), found.images.source(at), found.classes[n]) for at, n in enumerate(found.labels)]
