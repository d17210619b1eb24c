"""Listing follows no link astray, and accounts for each file that it leaves out."""

import os

import pytest

from lightning_recipes import RecipeError, check, pack
from lightning_recipes.data.listing import list_images
from support.layouts import read, write

PETS = {"cat/1.png": 1, "cat/2.png": 2, "dog/3.png": 3, "dog/4.png": 4}
TRAIN = [(1, "cat"), (2, "cat"), (3, "dog"), (4, "dog")]


def test_links_that_lead_back_up_loops_and_pipes_are_skipped_with_a_note(tmp_path, capsys):
    root = tmp_path / "pets"
    write(root, PETS)
    write(tmp_path, {"other/5.png": 5})
    (root / "cat/up").symlink_to("..")
    (root / "everything").symlink_to(tmp_path)
    (root / "dog/loop.png").symlink_to("loop.png")
    os.mkfifo(root / "dog/pipe.png")
    assert read(root, splits=["train"]) == {"train": TRAIN}
    said = capsys.readouterr().out
    assert "Warning" not in said
    assert all(part in said for part in ("everything (a link that leads back up)", "cat/up (a link", "and 1 more"))
    assert len(list_images(root / "dog")) == 2
    assert "loop.png (a loop of links)" in (said := capsys.readouterr().out)
    assert "pipe.png (a pipe" in said


def test_other_links_are_followed_until_they_lead_back(tmp_path):
    write(tmp_path, {"pets/cat/1.png": 1, "disk/dogs/3.png": 3, "disk/2.png": 2})
    (tmp_path / "pets/dog").symlink_to(tmp_path / "disk/dogs")
    (tmp_path / "pets/cat/2.png").symlink_to(tmp_path / "disk/2.png")
    (tmp_path / "disk/dogs/home").symlink_to(tmp_path / "pets")
    assert read(tmp_path / "pets", splits=["train"]) == {"train": TRAIN[:3]}


def test_a_link_to_a_missing_image_is_an_unreadable_image(tmp_path):
    write(tmp_path, PETS)
    (tmp_path / "cat/gone.png").symlink_to("unmounted/gone.png")
    [problem] = check("demo_classify", {"data.root": tmp_path}).problems
    assert "gone.png: No such file" in problem


@pytest.mark.parametrize("command", ["list", "pack", "demo_classify", "demo_reid", "demo_sr"])
def test_every_command_names_what_it_leaves_out(command, tmp_path, capsys):
    root = tmp_path / "pets"
    write(
        root,
        PETS | {"cat/scan.dcm": "", "cat/1.txt": "a cat", "cat/Thumbs.db": "", "cat/more.zip": "", "cat/b.avif": 7},
    )
    write(root, {"dog/download": (root / "cat/1.png").read_bytes()})
    if command == "list":
        assert [path.name for path in list_images(root)] == ["1.png", "2.png", "b.avif", "3.png", "4.png"]
    elif command == "pack":
        pack(root, tmp_path / "pack")
    else:
        check(command, {"data.root": root})
    said = capsys.readouterr().out
    assert f"1 file(s) in a format that is not read are left out: {root}/cat/scan.dcm." in said
    assert f"without an image's extension are left out: {root}/dog/download." in said
    # Among a data set's images, annotations are no news.
    assert (
        f"2 file(s) that are not images: {root}/cat/1.txt, " if command == "list" else "1 file(s) that are not"
    ) in said
    assert "cat/more.zip." in said


def test_a_set_of_unread_files_is_refused_for_that(tmp_path):
    write(tmp_path, {"cat/1.dcm": "", "dog/2.dcm": ""})
    with pytest.raises(RecipeError, match=r"2 file\(s\) in a format that is not read"):
        read(tmp_path)


def test_what_lies_beside_the_data_is_not_in_its_account(tmp_path, capsys):
    write(tmp_path / "pets", PETS)
    (tmp_path / "latest").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    assert read(tmp_path / "pets", splits=["train"]) == {"train": TRAIN}
    assert "Left out" not in capsys.readouterr().out
