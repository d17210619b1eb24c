from itertools import combinations

import numpy as np
import pytest

from lightning_recipes.int8.storage import IN_PLACE, SCHEMES, SECDED, flipped, random_flips


def random_blocks(count, seed=0):
    generator = np.random.default_rng(seed)
    blocks = generator.integers(-64, 64, (count, 8), np.int8)
    blocks[:, 7] = generator.integers(-128, 128, count)
    blocks[:2] = [[-64] * 7 + [-128], [63] * 7 + [127]]
    return blocks.view(np.uint8).ravel()


def in_every_block(bits, count):
    """The positions of these bits of each block. Bits from 64 up are in its check byte."""
    blocks = np.arange(count)
    return np.concatenate([64 * blocks + bit if bit < 64 else 64 * count + 8 * blocks + bit - 64 for bit in bits])


@pytest.mark.parametrize(("code", "bits", "pairs"), [(IN_PLACE, 64, 2016), (SECDED, 72, 2556)])
def test_every_single_flip_is_corrected_and_every_double_detected(code, bits, pairs):
    data = random_blocks(100)
    stored = code.encode(data)
    assert len(stored) * 8 == 100 * bits
    clean = code.decode(stored)
    assert (clean.data.tobytes(), len(clean.corrected), len(clean.zeroed)) == (data.tobytes(), 0, 0)
    for bit in range(bits):
        decoded = code.decode(flipped(stored, in_every_block([bit], 100)))
        assert (decoded.data.tobytes(), len(decoded.corrected), len(decoded.zeroed)) == (data.tobytes(), 100, 0)
    doubles = list(combinations(range(bits), 2))
    assert len(doubles) == pairs
    for pair in doubles:
        decoded = code.decode(flipped(stored, in_every_block(pair, 100)))
        assert (decoded.data.any(), len(decoded.corrected), len(decoded.zeroed)) == (False, 0, 100)


def test_errors_stay_in_their_blocks_of_a_long_array():
    data = random_blocks(40_000)
    decoded = IN_PLACE.decode(flipped(IN_PLACE.encode(data), np.array([64 * 16_384 + 6, 64 * 39_999, 64 * 39_999 + 9])))
    assert (decoded.corrected.tolist(), decoded.zeroed.tolist()) == ([16_384], [39_999])
    assert decoded.data.tobytes() == data[:-8].tobytes() + bytes(8)


def test_check_bits_take_only_the_redundant_bits():
    data = random_blocks(1000)
    changed = np.bitwise_or.reduce((IN_PLACE.encode(data) ^ data).reshape(-1, 8))
    assert changed.tolist() == [0x40] * 7 + [0]


@pytest.mark.parametrize("value", [64, -65, 127, -128])
def test_a_large_weight_is_never_encoded(value):
    with pytest.raises(ValueError, match="outside"):
        IN_PLACE.encode(np.array([0] * 6 + [value, 0], np.int8).view(np.uint8))


def test_parity_zeroes_the_one_weight_and_misses_two_flips():
    parity, data = SCHEMES["parity"], np.arange(1, 17, dtype=np.uint8)
    decoded = parity.decode(flipped(parity.encode(data), np.array([8 * 2, 8 * 9 + 6, 8 * 9 + 7])))
    assert decoded.data.tolist() == [1, 2, 0, *range(4, 10), 10 + 192, *range(11, 17)]
    assert decoded.zeroed.tolist() == [0]


def test_flips_have_their_rate_and_the_same_start_at_any_length():
    bits, rate = 10**7, 1e-3
    flips = random_flips(bits, rate, np.random.default_rng(0))
    assert (np.diff(flips) > 0).all()
    assert np.histogram(flips, 4, (0, bits))[0] == pytest.approx([2500] * 4, abs=4 * 50)
    assert np.array_equal(random_flips(bits // 2, rate, np.random.default_rng(0)), flips[flips < bits // 2])
    assert (
        len(random_flips(bits, 0, np.random.default_rng(0)))
        == len(random_flips(8, 1e-30, np.random.default_rng(0)))
        == 0
    )
