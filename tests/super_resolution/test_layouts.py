import pytest

from lightning_recipes import RecipeError
from lightning_recipes.super_resolution.config import SuperResolutionDataConfig
from lightning_recipes.super_resolution.layouts.walker import SuperResolutionSplits
from lightning_recipes.super_resolution.layouts.walker import pairs_of as listed_pairs
from support.layouts import write


def read(folder):
    source = SuperResolutionSplits(SuperResolutionDataConfig(root=folder))
    return source.read(["train"])["train"], source.findings


def pairs_of(folder, *files):
    write(folder, dict.fromkeys(files, 0))
    return read(folder)[0].images


@pytest.mark.parametrize(
    "files",
    [
        ("HR_train/a.png", "LR_train/a.png"),
        ("high/a.png", "low/a.png"),
        ("target/a.png", "input/a.png"),
        ("img_001_SRF_2_HR.png", "img_001_SRF_2_LR.png", "b.png", "c.png"),
    ],
)
def test_inputs_are_never_taken_for_the_truth(files, tmp_path):
    with pytest.raises(RecipeError, match="seems to be the input of another image"):
        pairs_of(tmp_path, *files)


@pytest.mark.parametrize("name", ["LR_real", "LR_unknown", "train_LR"])
def test_the_users_inputs_are_never_replaced_by_bicubic(name, tmp_path):
    with pytest.raises(RecipeError, match=f"{name} seems to hold inputs"):
        pairs_of(tmp_path, "HR/a.png", f"{name}/a.png")


def test_an_albums_name_hides_no_other_album(tmp_path):
    assert len(pairs_of(tmp_path, "2023/a.png", "2024/low tide.png", "mustang_gt/a.png")) == 3


@pytest.mark.parametrize(
    ("high", "low", "others"),
    [
        ("cam_{}_HR.png", "cam_{}_LR2.png", ["cam_{}_LR3.png"]),
        ("img_{}_SRF_2_HR.png", "img_{}_SRF_2_LR.png", []),
        ("gt-{}.png", "lq-{}.jpg", []),
        ("000{}.png", "000{}x2.png", ["000{}x4.png"]),
        ("a/{}.png", "a/{}_LR_x2.png", []),
    ],
)
def test_pairs_may_share_a_folder(high, low, others, tmp_path):
    pairs_of(tmp_path, *(name.format(number) for name in (high, low, *others) for number in (1, 2)))
    found, findings = read(tmp_path)
    assert list(listed_pairs(found)) == [(tmp_path / high.format(n), tmp_path / low.format(n)) for n in (1, 2)]
    assert findings.lines() == []


def test_what_has_no_partner_in_a_shared_folder_is_named(tmp_path):
    pairs_of(tmp_path, "1_HR.png", "1_LR.png", "2_HR.png", "2_LR.png", "3_HR.png", "4_LR.png", "1_bicubic.png")
    _, findings = read(tmp_path)
    assert [line.split()[0].rpartition("/")[2] for line in findings.lines()] == [
        "3_HR.png",
        "4_LR.png",
        "1_bicubic.png",
    ]


def test_pairs_of_another_scale_name_it(tmp_path):
    with pytest.raises(RecipeError, match=r"set data\.scale=4"):
        pairs_of(tmp_path, "1_HR.png", "1_LR4.png")


def test_photos_with_such_words_in_their_names_are_no_pairs(tmp_path):
    assert len(pairs_of(tmp_path, "tide.png", "low tide.png", "jeep 4x4.png", "hr office.png", "b.png")) == 5
