"""The memory that a classifier's preprocessing takes for a strip of an image, beside resizing it whole as timm does.

Each case runs in a fresh process, whose growth is measured at its peak.
"""

import argparse
import io

from PIL import Image

from benchmarks.common import in_new_process, print_table, resident
from lightning_recipes.data.images import for_scoring, read_image
from lightning_recipes.schema.spec import InputSpec, scoring_view

SIZES = ((20_000, 1), (2_000, 1), (500, 375))


def growth(size: tuple[int, int], whole: bool) -> int:
    file, spec = io.BytesIO(), InputSpec()
    Image.effect_noise(size, 64).convert("RGB").save(file, "PNG")
    for_scoring(Image.new("RGB", (8, 8)), spec)  # Pages in the code.
    before = resident("VmRSS", reset_peak=True)
    image = read_image(file.getvalue())
    if whole:
        full, box = scoring_view(*size, spec)
        image.resize(full, Image.Resampling.BILINEAR).crop(box)
    else:
        for_scoring(image, spec)
    return resident("VmHWM") - before


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--rival-limit", type=int, default=2_000, help="20000 takes over 5 GB")
    limit = arguments.parse_args().rival_limit

    def measured(size: tuple[int, int], whole: bool) -> str:
        return f"{in_new_process(growth, size, whole) / 1e6:,.1f} MB"

    rows = [
        [f"{size[0]:,}×{size[1]}", measured(size, False), measured(size, True) if size[0] <= limit else "not run"]
        for size in SIZES
    ]
    print_table(["PNG", "Ours", "Resized whole, then cropped"], rows)


if __name__ == "__main__":
    main()
