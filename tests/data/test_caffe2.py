from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lightning_recipes.data.formats.databases import BadRecord, is_caffe_datum, parse_record, write_record
from support.databases import BYTE, FLOAT, INT32, INT64, STRING, UINT8, encoded, label, message, raw, record

files, labels = st.binary(min_size=1, max_size=300), st.integers(-(2**31) + 1, 2**31 - 1)
pictures = arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3, 4])))


@given(files, labels, st.booleans(), st.booleans())
def test_an_encoded_image_from_the_protobuf_library_is_parsed(data, number, packed, extras):
    image = encoded(data) | ({"name": "x", "dims": [1]} if extras else {})
    box = [{"data_type": INT32, "int32_data": [1, 2, 3, 4]}] * extras
    value = record(image, label(number), *box, packed=packed)
    parsed = parse_record(value)
    assert (bytes(parsed.image), parsed.label) == (data, number)
    assert not is_caffe_datum(value)


@given(pictures, st.booleans(), st.sampled_from(["bytes", "integers", "floats"]))
def test_raw_pixels_from_the_protobuf_library_are_parsed(pixels, packed, kind):
    image = {
        "bytes": raw(pixels),
        "integers": {"data_type": UINT8, "dims": pixels.shape, "int32_data": pixels.ravel().tolist()},
        "floats": {"data_type": FLOAT, "dims": pixels.shape, "float_data": (pixels.ravel() / 255).tolist()},
    }[kind]
    np.testing.assert_array_equal(parse_record(record(image, label(0), packed=packed)).image, pixels)


def test_channels_may_come_first_or_be_left_out():
    pixels = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    np.testing.assert_array_equal(parse_record(record(raw(pixels.transpose(2, 0, 1)), label(0))).image, pixels)
    np.testing.assert_array_equal(parse_record(record(raw(pixels[..., 0]), label(0))).image, pixels[..., :1])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("kind", "field"), [(FLOAT, "float_data"), (INT64, "int64_data"), (13, "double_data")])
def test_a_label_may_be_any_kind_of_number(kind, field, packed):
    assert parse_record(record(encoded(b"x"), {"data_type": kind, field: [300]}, packed=packed)).label == 300


@given(files | pictures, labels)
def test_the_protobuf_library_reads_what_we_write(image, number):
    first, second = message("TensorProtos").FromString(write_record(image, number)).protos
    assert (second.data_type, list(second.int32_data)) == (INT32, [number])
    if isinstance(image, bytes):
        assert (first.data_type, list(first.string_data)) == (STRING, [image])
    else:
        assert (first.data_type, tuple(first.dims), first.byte_data) == (BYTE, image.shape, image.tobytes())


@given(files | pictures, labels)
def test_every_cut_is_refused(image, number):
    value = write_record(image, number)
    for length in range(len(value)):
        with pytest.raises(BadRecord):
            parse_record(value[:length])


@given(files | pictures, st.integers(0, 2**32))
def test_damage_gives_a_record_or_our_error_and_nothing_else(image, seed):
    generator, whole = np.random.default_rng(seed), write_record(image, 7)
    for _ in range(40):
        value = bytearray(whole)
        # Near the ends, where the structure is.
        for position in generator.integers(-8, 12, 2):
            value[position] = generator.integers(256)
        assert is_caffe_datum(bytes(value)) in (True, False)
        with suppress(BadRecord):
            parsed = parse_record(bytes(value))
            assert isinstance(parsed.label, int)
            assert isinstance(parsed.image, memoryview) or parsed.image.shape[2] in (1, 3, 4)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([encoded(b"x")], "an image and a label"),
        ([encoded(b"x"), {"int32_data": [1, 2]}], "2 labels"),
        ([encoded(b"x"), {"float_data": [0.5]}], "not a class number"),
        ([encoded(b"x"), {"float_data": [float("nan")]}], "not a class number"),
        ([{"data_type": BYTE, "dims": [4, 4, 3], "byte_data": b"abc"}, label(0)], "3 values"),
        ([raw(np.zeros((5, 6, 7), np.uint8)), label(0)], "channels"),
        ([{"dims": [1, 1], "float_data": [-2]}, label(0)], "between 0 and 1"),
    ],
)
def test_what_is_no_labelled_image_says_why(tensors, cause):
    with pytest.raises(BadRecord, match=cause):
        parse_record(record(*tensors))


@given(files, st.booleans())
def test_caffes_records_are_known(data, is_encoded):
    fields = {"encoded": True} if is_encoded else {"channels": 1, "height": 1, "width": len(data)}
    assert is_caffe_datum(message("Datum")(data=data, label=3, **fields).SerializeToString())
