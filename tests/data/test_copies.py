"""Finding resized and re-encoded copies."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from sklearn.datasets import load_digits

from lightning_recipes import check
from lightning_recipes.data.splits import copies
from lightning_recipes.data.splits.holdout import components
from support.photos import copy_of, exposed, photo, save


def test_check_lists_copies_across_splits_and_nothing_else(tmp_path):
    originals = {f"train/{'ab'[n % 2]}/{n}.png": photo(n, (256, 192)) for n in range(30)}
    planted = {
        "val/a/0.jpg": copy_of(originals["train/a/0.png"], 0.3),
        "val/b/1.webp": copy_of(originals["train/b/1.png"], 1.5, "WEBP", 20),
        "val/a/2.png": originals["train/a/2.png"].resize((100, 100)),
    }
    others = {
        "train/a/within.jpg": copy_of(originals["train/a/4.png"]),
        "val/a/new.png": photo(99),
        "train/a/dark.png": Image.new("L", (40, 40), 3),
        "val/a/darker.png": Image.new("L", (40, 40), 2),
    }
    save(tmp_path, originals | planted | others)
    assert sorted(check("demo_classify", {"data.root": tmp_path}).problems) == sorted(
        f"Duplicate across splits, resized or re-encoded: {tmp_path}/train{name[3:7]}.png (train) = "
        f"{tmp_path}/{name} (val)"
        for name in planted
    )


def test_the_search_finds_what_comparing_all_pairs_finds():
    generator = np.random.default_rng(0)
    patterns = generator.standard_normal((4000, copies._PATTERN))
    patterns[:300] = patterns[-300:] + generator.uniform(0, 0.35, (300, 1)) * patterns[:300]
    patterns = (patterns / np.linalg.norm(patterns, axis=1, keepdims=True)).astype(np.float16)
    found = copies.find_copies(np.pad(patterns, ((0, 0), (0, copies._COLOURS))))
    signatures = np.pad(patterns, ((0, 0), (0, copies._COLOURS))).astype(np.float32)
    first, second = np.nonzero(np.triu(signatures @ signatures.T, 1) > 0.3)
    same = copies._toned_correlation(signatures[first], signatures[second]) >= copies.SAME_PICTURE
    assert np.array_equal([found.first, found.second], [first[same], second[same]])
    assert 200 < len(found.first) < 300


@pytest.mark.parametrize(("gain", "gamma"), [(0.4, 1), (0.4, 1.5), (1, 0.5), (1.6, 0.7), (1.6, 1.5)])
@pytest.mark.parametrize(("saturation", "least"), [(0.4, copies.SAME_PICTURE), (1, copies.NEAR_COPY)])
def test_copies_are_found_at_another_exposure(gain, gamma, saturation, least):
    """Vivid colours clip in one channel first, which changes their hue."""
    photos = [ImageEnhance.Color(photo(number)).enhance(saturation) for number in range(40)]
    planted = [copy_of(exposed(each, gain, gamma), quality=80) for each in photos[:10]]
    found = copies.find_copies(np.stack([*map(copies.signature, photos + planted)]), least)
    assert (found.first.tolist(), found.second.tolist()) == (list(range(10)), list(range(40, 50)))


def test_one_shape_in_another_colour_is_no_copy():
    shade = np.asarray(photo(0).convert("L"))[..., None]
    tinted = [Image.fromarray((shade * tint).astype(np.uint8)) for tint in ([1, 0.3, 0.2], [0.2, 0.3, 1])]
    assert not len(copies.find_copies(np.stack([*map(copies.signature, tinted)])).first)


@pytest.mark.parametrize(("reshaped", "recoloured"), [(True, False), (False, True), (True, True)])
def test_a_copy_may_differ_a_little_in_shape_or_in_colour_but_not_in_both(reshaped, recoloured):
    """Two shirts that were laid on one sheet differ in both."""
    one, another = (np.asarray(photo(number).convert("L"), float)[..., None] * [0.7, 0.7, 0.7] for number in (0, 1))
    changed = one + 0.29 * reshaped * (another - another.mean()) + recoloured * np.array([40, 20, 0])
    pair = [Image.fromarray(each.clip(0, 255).astype(np.uint8)) for each in (one, changed)]
    assert len(copies.find_copies(np.stack([*map(copies.signature, pair)])).first) == (not (reshaped and recoloured))


def test_thousands_of_copies_of_one_picture_are_joined_by_few_pairs():
    found = copies.find_copies(np.tile(copies.signature(photo(0)), (3000, 1)))
    assert len(found.first) < 10 * 3000
    assert not components(3000, found.first, found.second).any()


def test_different_digits_are_no_copies_though_they_look_alike():
    digits = [Image.fromarray((15 * each).astype(np.uint8)) for each in load_digits().images]
    found = copies.find_copies(np.stack([*map(copies.signature, [*digits, copy_of(digits[1], quality=90)])]))
    assert (found.first.tolist(), found.second.tolist()) == ([1], [len(digits)])


def test_flat_pictures_alone_give_no_pairs():
    assert not len(copies.find_copies(np.stack([copies.signature(Image.new("RGB", (9, 9)))] * 3)).first)
