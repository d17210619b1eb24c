"""Converts a classifier to a fully int8 .tflite file, and scores that in tflite-micro's interpreter.

It needs an environment of its own: see "A microcontroller" in docs/distillation.md.
"""

import argparse
import random
import tempfile
from pathlib import Path

import litert_torch
import numpy as np
import torch
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import Quantizer, recipe
from tflite_micro import runtime

from lightning_recipes import load
from lightning_recipes.extend import for_scoring, read_image

CALIBRATION_IMAGES = 256
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif"}


def photos_in(folder: Path) -> list[Path]:
    if not (photos := sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES)):
        raise SystemExit(f"{folder} holds no photos.")
    return photos


def pixels(photo: Path, spec) -> np.ndarray:
    """Returns what the model scores, as 1×H×W×3 floats in [0, 1]."""
    image = read_image(photo, pixel_range=spec.pixel_range)
    return for_scoring(image, spec).permute(1, 2, 0)[None].numpy() / np.float32(255)


def convert(model, photos: list[Path]) -> bytes:
    """Weights get a scale for each channel, and activations their ranges on these photos."""
    inputs = [pixels(photo, model.spec) for photo in photos]
    # A microcontroller's kernels have their channels last.
    network = litert_torch.to_channel_last_io(model, args=[0]).eval()
    with tempfile.TemporaryDirectory() as folder:
        litert_torch.convert(network, (torch.from_numpy(inputs[0]),)).export(in_float := f"{folder}/float.tflite")
        quantizer = Quantizer(in_float, recipe.static_wi8_ai8())
        ranges = quantizer.calibrate({"serving_default": [{"args_0": each} for each in inputs]})
        quantized = bytearray(quantizer.quantize(ranges).quantized_model)
    # The quantiser puts large weights after the model's own buffer, where tflite-micro takes them for zeros.
    return flatbuffer_utils.convert_object_to_bytearray(flatbuffer_utils.read_model_from_bytearray(quantized))


def classify(interpreter, image: np.ndarray) -> int:
    """Does what the firmware will: it turns the pixels into the input's integers, and takes the largest output."""
    grid = interpreter.get_input_details(0)["quantization_parameters"]
    integers = np.rint(image / grid["scales"][0] + grid["zero_points"][0]).clip(-128, 127)
    interpreter.set_input(np.ascontiguousarray(integers, np.int8), 0)
    interpreter.invoke()
    return int(interpreter.get_output(0).argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint")
    parser.add_argument("output", type=Path, help="the .tflite file to write")
    parser.add_argument("--calibrate", type=Path, required=True, help="training photos, with or without labels")
    parser.add_argument("--test", type=Path, help="photos to score, in a folder for each class")
    given = parser.parse_args()
    if given.output.exists():
        raise SystemExit(f"{given.output} exists. Name another file, or remove it.")

    model, photos = load(given.run), photos_in(given.calibrate)
    given.output.write_bytes(convert(model, random.Random(0).sample(photos, min(CALIBRATION_IMAGES, len(photos)))))
    print(f"Wrote {given.output} ({given.output.stat().st_size / 1e6:.2f} MB). Its outputs are {model.classes}.")

    interpreter = runtime.Interpreter.from_file(str(given.output), arena_size=2**25)
    interpreter.print_allocations()
    if given.test:
        photos = photos_in(given.test)
        in_int8 = [model.classes[classify(interpreter, pixels(photo, model.spec))] for photo in photos]
        in_float = [found.label for found in model.predict(photos)]
        for name, labels in (("tflite-micro", in_int8), ("PyTorch", in_float)):
            right = sum(label == photo.parent.name for label, photo in zip(labels, photos, strict=True))
            print(f"{name}: top-1 {right / len(photos):.1%} ({right} of {len(photos)})")


if __name__ == "__main__":
    main()
