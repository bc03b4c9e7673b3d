"""From a folder of images and its sheet to an ONNX file, which is then served with neither torch nor ccl-dist.

python examples/images_to_onnx.py photos data.sensitive=site data.label=bright [more settings]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image, ImageOps

folder, *settings = sys.argv[1:]
sheet = Path(folder, "sheet.csv")  # a row for each image, with its name under `file`


def ccl(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "ccl_dist", *arguments], check=True)


ccl("train", "images", f"data.path={folder}", f"data.sheet={sheet}", "out=runs/photos", *settings)
ccl("export", "runs/photos", "--out", "runs/photos-model", "--onnx")

# The service. The export's README.md has a longer `square`, for rotated and transparent photographs too.
session = onnxruntime.InferenceSession("runs/photos-model/model.onnx")
side = session.get_inputs()[0].shape[-1]


def square(path: Path) -> np.ndarray:
    """Return an image as an array [3, side, side] in [0, 1]. The graph does the rest."""
    image = ImageOps.fit(Image.open(path).convert("RGB"), (side, side), Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


files = pd.read_csv(sheet)["file"].head(8)
images = np.stack([square(Path(folder, file)) for file in files])
classes, scores = session.run(["class", "score"], {"images": images})
answers = pd.DataFrame({"file": files, "class": classes, "score": scores})
print(answers)
