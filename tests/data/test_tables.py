import csv
import io
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_recipes import RecipeError, load_recipe
from lightning_recipes.data.labels.rows import FileFinder
from lightning_recipes.data.labels.tables import read_table
from lightning_recipes.data.table import ReadOptions

CLEAN = "path,label\nimages/a.jpg,007\nimages/été b.jpg,NA\nimages/c.png,café crème\n"
COLUMNS = {"path": ["images/a.jpg", "images/été b.jpg", "images/c.png"], "label": ["007", "NA", "café crème"]}
ROWS = CLEAN.partition("\n")[2]


def read(content, required=("path", "label"), optional=(), **options):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path("labels.csv"), required, optional, **options)


def each_line(change):
    return "".join(change(*line.split(",")) + "\n" for line in CLEAN.splitlines())


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "title": "Image labels\nMade on 1 May, by hand;\n\n" + CLEAN,
    "padded title": "Images;;\n;;\n" + CLEAN.replace(",", ";").replace("\n", ";\n"),
    "empty rows": CLEAN.replace("\n", "\n\n , \n"),
    "other names": "File Name,CLASS\n" + ROWS,
    "one unknown name": "image_id,diseased\n" + ROWS,
    "unknown names": "fichier,espèce\n" + ROWS,
    "no header": ROWS,
    "no header, label first": each_line(lambda path, label: f"{label},{path}").partition("\n")[2],
    "more columns": each_line(lambda path, label: f"id,{label},x,{path}"),
    "spaces": each_line(lambda path, label: f" {path} ,  {label}\xa0"),
    "quotes": each_line(lambda path, label: f'"{path}", "{label}" '),
    "no-break space": CLEAN.replace("é c", "é\xa0c"),
    "backslashes": CLEAN.replace("/", "\\"),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "two files joined": CLEAN.replace("NA\n", "NA\n\ufeffpath,label\n# The second batch\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_result(form):
    assert read(FORMS[form]).columns == COLUMNS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file_is_read(encoding):
    text = "path,label\n" + f"{'folder/' * 40}a.jpg,cat\n" * 1000 + "b.jpg,café"
    assert read(text.encode(encoding)).columns["label"][-1] == "café"


def test_bytes_in_no_known_encoding_are_refused_and_not_guessed():
    with pytest.raises(RecipeError, match="Save it as UTF-8"):
        read("path,label\na.jpg,犬、猫\n".encode("shift_jis"))


def test_caffes_lists_may_have_spaces_in_their_paths():
    table = read("my cat.JPEG 3\n\nb.jpg   04\n")
    assert (table.columns, list(table.lines)) == ({"path": ["my cat.JPEG", "b.jpg"], "label": ["3", "04"]}, [1, 3])


@pytest.mark.parametrize("header", ["path,identity,camera", "Image,ID,Cam", "id,pid,camid"])
def test_a_name_such_as_id_goes_to_the_column_that_has_no_better(header):
    table = read(f"{header}\na.jpg,7,\n", ["path", "identity"], ["camera"])
    assert table.columns == {"path": ["a.jpg"], "identity": ["7"], "camera": [""]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no usable rows"),
        ("path,label\na.jpg,cat\nb.jpg,dog, small\n", "line 3: the row has 3 values"),
        ("Title\npath,label\n\na.jpg\n", r"line 4: the row \(a.jpg\) has no label"),
        ('path,label,note\na.jpg,cat,"5 cm\nb.jpg,dog,\n', "line 2: a quote is opened and never closed"),
        ('path,label\na.jpg,"cat\nb.jpg,dog"\n', "line 2: the label runs over several lines"),
        ("path,label,class\na.jpg,cat,cat\nb.jpg,dog,3\n", "line 3: the columns label and class could both be"),
        ("image,cat,dog\na.jpg,0.7,0.3\n", "has no label column. It has image, cat, dog"),
        ("path,split\na.jpg,train\n", "has no label column"),
        ("a.jpg 1\nb.jpg 2 3\n", "line 2: the row has 3 values"),
    ],
)
def test_what_is_ambiguous_is_refused_by_line(content, message):
    with pytest.raises(RecipeError, match=message):
        read(content)


def test_a_huge_file_is_refused_unread():
    with Path("labels.csv").open("wb") as file:
        file.truncate(1_000_000_001)
    with pytest.raises(RecipeError, match="the limit for a label file"):
        read_table(Path("labels.csv"), ["path", "label"])


def test_bad_rows_can_be_listed():
    problems = []
    table = read("path,label\na.jpg,\nb.jpg,x\n,y\n", report=problems.append)
    assert (table.columns["path"], table.where(0), len(problems)) == (["b.jpg"], "labels.csv, line 3", 2)


WORDS = st.text("ab7é,;|\"' ", min_size=1).map(lambda text: " ".join(f"x{text}".split()))


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_what_the_csv_module_writes_is_read_back(rows, separator, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("path", "label"), *rows])
    assert list(zip(*read(text.getvalue().encode(encoding)).columns.values(), strict=True)) == rows


@given(st.lists(st.sampled_from([b"path", b"label", b"a.jpg", b",", b";", b'"', b"\n", b"\r", b" ", b"\0", b"\xff"])))
def test_any_file_is_read_or_refused(pieces):
    try:
        table = read(b"".join(pieces))
    except RecipeError as error:
        assert "labels.csv" in str(error)  # noqa: PT017
    else:
        assert all(len(column) == len(table.lines) and all(column) for column in table.columns.values())


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ("cat/1.jpg", [0]),
        ("./Cat//1.JPG", [0]),
        ("C:/Users/me/dog/1.jpg", [1]),
        ("1", [0, 1]),
        ("bird/1.jpg", []),
        ("v1.2", [2]),
        ("a", [3]),
        ("A", [4]),
    ],
)
def test_rows_find_their_files(written, found):
    assert FileFinder(["cat/1.jpg", "dog/1.jpg", "dog/v1.2.png", "a.png", "A.png"]).find(written) == found


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows_loads(encoding, tmp_path):
    text = "# Mes données\r\ndefaults: [demo_classify]\r\ndata:\r\n  root: données\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    assert load_recipe("mine.yaml").data.root == str(tmp_path / "données")


def test_in_a_list_with_spaces_the_last_value_may_have_several_words():
    Path("list.txt").write_text("0001 707-320\n0002 Cessna 172\n0003 DHC 8 100\n")
    with pytest.raises(RecipeError, match="2 columns and no header"):
        read_table(Path("list.txt"), ["path", "label"])
    found = read_table(Path("list.txt"), ["path", "label"], options=ReadOptions(image_column="1"))
    assert found.columns == {"path": ["0001", "0002", "0003"], "label": ["707-320", "Cessna 172", "DHC 8 100"]}
