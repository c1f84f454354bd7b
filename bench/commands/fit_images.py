"""Fits ViT-B/16 from a folder of images: by default, crops of the photographs that come with scikit-image."""

import argparse
import random
import tempfile
from pathlib import Path

import skimage.data
from PIL import Image

import mod_mlir
from models.hub import fetch

MODEL = "google/vit-base-patch16-224"
PHOTOGRAPHS, CROPS = ("astronaut", "camera", "chelsea", "coffee", "coins", "hubble_deep_field", "retina", "rocket"), 20


def write_crops(folder: Path) -> Path:
    draw = random.Random(0)
    for name in PHOTOGRAPHS:
        picture = Image.fromarray(getattr(skimage.data, name)())
        for number in range(CROPS):
            side = int(min(picture.size) * draw.uniform(0.4, 1))
            left, top = (draw.randint(0, size - side) for size in picture.size)
            picture.crop((left, top, left + side, top + side)).save(folder / f"{name}-{number}.jpg")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("--flops", type=float, default=0.8)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--report", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = {"flops": args.flops, "minutes": args.minutes, "report": args.report}
        images = args.images or write_crops(Path(folder))
        result = mod_mlir.fit(fetch(MODEL), Path(folder, "fitted.onnx"), data=images, processor=MODEL, **options)
    print(f"{result.steps} steps; {result.flops:.3f} of the FLOPs; KL {result.loss:.4f} on the held-back images")


if __name__ == "__main__":
    main()
