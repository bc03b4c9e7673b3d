"""Made-up data for the manual, tests, benchmarks and the fault campaign.

`python -m tools.synthetic [FOLDER]` writes the files that the manual's examples read there, or into the current folder.
"""

import io
import sys
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image


def people(n: int, seed: int = 0) -> pd.DataFrame:
    """Return a table whose label `repaid` follows `income`, which follows `sex`."""
    rng = np.random.default_rng(seed)
    male = rng.random(n) < 0.6
    income = rng.normal(40_000 + 8_000 * male, 9_000).round(2)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, n),
            "income": income,
            "region": rng.choice(["east", "north", "south", "west"], n),
            "sex": np.where(male, "Male", "Female"),
            "repaid": np.where(income + rng.normal(0, 4_000, n) > 45_000, "yes", "no"),
        }
    )


def image_folder(folder: Path, n: int, size: int = 24, suffix: str = "png", seed: int = 0) -> Path:
    """Write smooth random images, lighter where `bright` is 1 and redder at site a. Returns their sheet."""
    rng = np.random.default_rng(seed)
    sheet = pd.DataFrame({"file": [f"{i % 3}/{i:06d}.{suffix}" for i in range(n)]})
    sheet = sheet.assign(site=rng.choice(["a", "b"], n), bright=rng.integers(2, size=n))
    for name, site, bright in sheet.itertuples(index=False):
        pixels = rng.integers(120, size=(6, 6, 3)) + 60 * bright + np.array([60 * (site == "a"), 0, 0])
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).resize((size, size), Image.Resampling.BICUBIC).save(folder / name)
    sheet.to_csv(folder / "sheet.csv", index=False)
    return folder / "sheet.csv"


def many_jpegs(folder: Path, numbers: range, size: int, photos: Sequence[Image.Image] = ()) -> Path:
    """Add these images to a folder and its sheet, quickly. They are a few pictures, each time a little altered."""
    rng = np.random.default_rng(0)
    contents = []
    for number in range(min(len(numbers), 64)):
        if photos:
            photo = photos[number % len(photos)]
        else:
            photo = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        content = io.BytesIO()
        photo.resize((size, size), Image.Resampling.BICUBIC).save(content, "JPEG", quality=90)
        contents.append(content.getvalue())
    names = [f"{number // 1000:04}/{number:08}.jpg" for number in numbers]
    for subfolder in {name[:4] for name in names}:
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    for number, name in zip(numbers, names, strict=True):
        variant, picture = divmod(number, len(contents))
        (folder / name).write_bytes(_altered(contents[picture], variant))
    sheet = pd.DataFrame({"file": names, "site": rng.choice(["a", "b"], len(names)), "bright": np.array(numbers) % 2})
    sheet.to_csv(folder / "sheet.csv", index=False, mode="a", header=not (folder / "sheet.csv").exists())
    return folder / "sheet.csv"


def _altered(jpeg: bytes, number: int) -> bytes:
    """Change a JPEG's pixels: add the number's digits in base 4 to the first entries of its quantisation table."""
    content = bytearray(jpeg)
    table = jpeg.index(b"\xff\xdb") + 5  # past the segment's marker, length and number
    for place in range(10):
        content[table + 1 + place] += number // 4**place % 4
    return bytes(content)


def tiny_dinov2(folder: Path, width: int = 12) -> None:
    """Save a DINOv2 of three small blocks with random weights, as transformers saves a released one."""
    import torch
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    sizes = {"hidden_size": width, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Dinov2Model(Dinov2Config(**sizes, initializer_range=0.2)).save_pretrained(folder)
    BitImageProcessor(image_mean=[0.4] * 3, image_std=[0.2] * 3).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nMade up, for examples and tests.\n")


def write_the_manuals_files() -> None:
    names = ("loans.csv", "new.csv", "scores.csv", "x.npy", "photos", "tiny-dinov2")
    taken = [name for name in names if Path(name).exists()]
    if taken:
        raise SystemExit(f"{', '.join(taken)} would be overwritten, so nothing was written. Move them first.")
    loans = people(4000)
    loans.to_csv("loans.csv", index=False)
    loans.drop(columns="repaid").to_csv("new.csv", index=False)
    chance = (loans["income"].rank() / len(loans)).round(3)
    loans.assign(p=chance, guess=np.where(chance > 0.5, "yes", "no")).to_csv("scores.csv", index=False)
    np.save("x.npy", loans[["age", "income"]].to_numpy())
    image_folder(Path("photos"), 60)
    tiny_dinov2(Path("tiny-dinov2"))


if __name__ == "__main__":
    home = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    home.mkdir(parents=True, exist_ok=True)
    with chdir(home):
        write_the_manuals_files()
