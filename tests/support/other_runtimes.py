"""Exports of each task, opened in other runtimes than the one that `export` checks with.

`write FOLDER` needs this package. `check FOLDER RUNTIME…` needs only NumPy and those, and prints what opens where.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

BATCHES = (1, 2)
# OpenCV 4 gets a depthwise convolution wrong where the feature map is smaller than its kernel, so the images are large.
_SMALL = {"data.root": "demo:digits", "data.batch_size": 8, "model.pretrained": False, "data.image_size": 32}
MODELS = {
    "ResNet-18": ("finetune", _SMALL),
    "EfficientNet-Lite0": ("finetune", _SMALL | {"model.name": "timm/efficientnet_lite0", "data.image_size": 160}),
    "transformer": ("finetune", _SMALL | {"model.name": "timm/test_vit"}),
    "trained in int8": ("demo_int8", {}),
    "re-identification": ("demo_reid", {}),
    "upscaler": ("demo_sr", {}),
}
TOLERANCES = {"fp32": 1e-4, "int8": 0.1}
KNOWN_TO_FAIL = {("transformer, fp32", "OpenCV"), ("transformer, int8", "OpenCV")}
"""OpenCV 4 cannot repeat a class token for a batch of any size."""


def write(folder):
    import onnxruntime

    from lightning_recipes import export, load, train
    from support.databases import photo

    for name, (recipe, keys) in MODELS.items():
        short = {"trainer.max_steps": 8, "trainer.limit_val_batches": 1, "data.workers": 0, "report": False}
        run = train(recipe, keys | short | {"run_dir": folder / name}).dir
        size = load(run).spec.size or (40, 56)
        images = np.stack([photo(seed, *size).transpose(2, 0, 1) for seed in range(max(BATCHES))]) / np.float32(255)
        for precision in ("int8",) if recipe == "demo_int8" else TOLERANCES:
            file = export(
                run, {"trainer.limit_val_batches": 0}, output=folder / f"{name}, {precision}.onnx", precision=precision
            )
            session = onnxruntime.InferenceSession(file)
            outputs = {str(count): session.run(None, {"images": images[:count]})[0] for count in BATCHES}
            np.savez(file.with_suffix(".npz"), images=images, **outputs)


def in_onnxruntime(file, images):
    import onnxruntime

    return onnxruntime.InferenceSession(file).run(None, {"images": images})[0]


def in_opencv(file, images):
    import cv2

    network = cv2.dnn.readNetFromONNX(file)
    network.setInput(images)
    return network.forward()


def in_openvino(file, images):
    import openvino

    return openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)[0]


RUNTIMES = {"onnxruntime": in_onnxruntime, "OpenCV": in_opencv, "OpenVINO": in_openvino}


def difference(run, file):
    """Returns the largest difference from the newest onnxruntime, as a share of the outputs' norm, or the error."""
    saved, found = np.load(file.with_suffix(".npz")), []
    for count in BATCHES:
        try:
            outputs, expected = run(str(file), saved["images"][:count].copy()), saved[str(count)]
        except Exception as error:
            return " ".join(str(error).split())[-160:]
        if outputs.shape != expected.shape:
            return f"the shape {outputs.shape}, not {expected.shape}"
        found.append(distance(outputs, expected))
    return max(found)


def distance(outputs, expected):
    return np.linalg.norm(outputs - expected) / np.linalg.norm(expected)


def tolerance(file):
    """A barely trained network amplifies rounding, so runtimes may differ by as much as its int8 does from its fp32."""
    name, _, precision = file.stem.rpartition(", ")
    if not (in_float := file.with_name(f"{name}, fp32.npz")).exists():
        return TOLERANCES[precision]
    own, exact = np.load(file.with_suffix(".npz")), np.load(in_float)
    return max(TOLERANCES[precision], *(distance(own[str(count)], exact[str(count)]) for count in BATCHES))


def check(folder, *runtimes):
    files, surprises = sorted(folder.glob("*.onnx")), 0
    for file in files:
        for name in runtimes:
            with ProcessPoolExecutor(1) as pool:  # A runtime may crash.
                job = pool.submit(difference, RUNTIMES[name], file)
            found = "a crash" if job.exception() else job.result()
            works = not isinstance(found, str) and found <= tolerance(file)
            surprises += not (works or (file.stem, name) in KNOWN_TO_FAIL)
            print(f"{file.stem} in {name}:", "works," if works else "FAILS,", found)
    return surprises or not files


if __name__ == "__main__":
    sys.exit({"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]).resolve(), *sys.argv[3:]))
