import bz2
import gzip
import hashlib
import http.server
import io
import os
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ccl_dist.core import archives
from ccl_dist.data import published_tables
from ccl_dist.data.summary import summarise
from ccl_dist.tables.splits import Split
from tests.helpers import codes, dataset, read, refused, train
from tools.synthetic import image_folder

OWN = ["images", "data.path=photos", "data.sheet=photos/sheet.csv", "data.sensitive=site", "data.label=bright"]


def write_images(folder, names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i, name in enumerate(names):
        Image.new("RGB", (18, 22), (5 * i % 256, 40 * (i % 6), 9 * (i // 6))).save(
            Path(folder, name), "JPEG", quality=98
        )


def archive(folder, kind):
    shutil.make_archive(folder, kind, Path(folder).parent, Path(folder).name)
    shutil.rmtree(folder)


def write_celeba(root, kaggle):
    names = [f"{i:06d}.jpg" for i in range(1, 61)]
    write_images(f"{root}/img_align_celeba", names[:48])
    values = np.random.default_rng(0).choice([-1, 1], (60, 4))
    frame = pd.DataFrame(values, pd.Index(names, name="image_id"), ["Attractive", "Male", "Smiling", "Wavy_Hair"])
    components = pd.Series([0, 0, 1, 2] * 15, frame.index, name="partition")
    if kaggle:
        frame.to_csv(f"{root}/list_attr_celeba.csv", lineterminator="\r\n")
        components.to_csv(f"{root}/list_eval_partition.csv")
    else:
        rows = [name + "".join(f"{value:3d}" for value in row) for name, row in zip(names, values, strict=True)]
        Path(root, "list_attr_celeba.txt").write_text("\r\n".join(["60", " ".join(frame) + " ", *rows]))
        components.to_csv(f"{root}/list_eval_partition.txt", sep=" ", header=False)
    return frame


@pytest.mark.parametrize("kaggle", [False, True])
@pytest.mark.parametrize("kind", [None, "zip", "gztar"])
def test_celeba_in_any_layout_and_in_part(kaggle, kind):
    frame = write_celeba("data/CelebA", kaggle)
    if kind:
        archive("data/CelebA/img_align_celeba", kind)
    built = dataset("celeba", "data.path=data" if kaggle else "data.path=data/CelebA")
    assert built.split.tolist() == [0, 0, 1, 2] * 12
    assert built.dropped[0].rows == 12
    np.testing.assert_array_equal(built.tasks["Smiling"].codes, frame.Smiling[:48] > 0)
    np.testing.assert_array_equal(np.array(built.groups.names)[built.groups.codes] == "Male", frame.Male[:48] > 0)
    reds = {position: int(pixels[0, 0, 0]) for position, pixels in built.inputs.images.decoded(8)}
    assert [reds[i] for i in range(48)] == pytest.approx(5 * np.arange(48), abs=2)


@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
def test_celebas_lists_may_have_any_line_ends(end):
    write_celeba("celeba", kaggle=False)
    clean = dataset("celeba", "data.path=celeba").fingerprints
    for path in Path("celeba").glob("*.txt"):
        path.write_bytes(end.join(path.read_bytes().splitlines()))
    assert dataset("celeba", "data.path=celeba").fingerprints == clean


@pytest.mark.parametrize(
    ("name", "spoil", "expected"),
    [
        (
            "list_attr_celeba.txt",
            lambda _: b"<!DOCTYPE html><title>Quota exceeded",
            ["web-page", "list_attr_celeba.txt"],
        ),
        ("list_attr_celeba.txt", lambda content: content[:-24], ["damaged-dataset", "list_attr_celeba.txt", "60 rows"]),
        ("list_attr_celeba.txt", lambda content: content[:-6], ["damaged-dataset", "000060.jpg"]),
        ("img_align_celeba.zip", lambda content: content[:2000], ["damaged-archive", "img_align_celeba.zip"]),
    ],
)
def test_a_bad_celeba_download_is_named(name, spoil, expected):
    write_celeba("celeba", kaggle=False)
    archive("celeba/img_align_celeba", "zip")
    Path("celeba", name).write_bytes(spoil(Path("celeba", name).read_bytes()))
    with refused(*expected):
        dataset("celeba", "data.path=celeba")


def test_utkface_lists_malformed_names_and_keeps_copies_together():
    names = [f"{20 + i}_{i % 2}_{i % 5}_2017011617452{i:04d}.jpg.chip.jpg" for i in range(40)]
    write_images("UTKFace", [*names, "61_1_20170109142408075.jpg.chip.jpg", "55_0_0_20170116232725357jpg.chip.jpg"])
    for i, name in enumerate(names):
        shutil.copy(f"UTKFace/{name}", f"UTKFace/9{i % 10}_0_1_2017{i}.jpg.chip.jpg")
    built = dataset("utkface", "data.path=.")
    assert built.dropped[0].examples == ["61_1_20170109142408075.jpg.chip.jpg"]
    assert pd.Series(built.split).groupby(built.inputs.images.keys).nunique().tolist() == [1] * 41
    assert built.tasks["age>=35"].codes.sum() == 25 + 1 + 40
    assert len(dataset("utkface", "data.path=UTKFace", "data.sensitive=race").groups.names) == 5


@pytest.mark.parametrize(
    "spell",
    [lambda name: name.replace("/", "\\"), lambda name: Path(name).stem, lambda name: f"C:/me/photos/{name.upper()} "],
    ids=["backslashes", "stem", "elsewhere"],
)
def test_a_sheet_may_spell_file_names_in_many_ways(spell):
    sheet = pd.read_csv(image_folder(Path("photos"), 40))
    clean = dataset(*OWN).fingerprints
    sheet.assign(file=sheet.file.map(spell)).to_csv("photos/sheet.csv", sep=";", index=False, encoding="utf-16")
    assert dataset(*OWN).fingerprints == clean


def test_an_ambiguous_name_is_refused():
    sheet = pd.read_csv(image_folder(Path("photos"), 40))
    shutil.copy("photos/0/000000.png", "photos/1/000000.png")
    sheet.assign(file=sheet.file.str[2:]).to_csv("photos/sheet.csv", index=False)
    with refused("which-image", "line 2", "'000000.png'", "0/000000.png, 1/000000.png"):
        dataset(*OWN)
    sheet[:2].assign(file=["0/000000.png", "1/000000.png"]).to_csv("photos/sheet.csv", index=False)
    with refused("other-folders"):
        dataset(*OWN, "data.path=photos/0")


def test_bad_images_are_refused_or_dropped_even_after_a_clean_scan():
    image_folder(Path("photos"), 40)
    dataset(*OWN)
    victim = Path("photos/1/000001.png")
    stamp = victim.stat()
    victim.write_bytes(bytes(stamp.st_size))
    os.utime(victim, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with refused("bad-image", "1 image(s)", "000001.png"):
        dataset(*OWN)
    Path("photos/2/000005.png").unlink()
    assert dataset(*OWN, "data.on_bad_image=drop").source_rows[:5].tolist() == [0, 2, 3, 4, 6]


def test_archives_write_nothing_and_may_not_expand_without_bound(tmp_path, monkeypatch):
    Path("in").mkdir()
    with tarfile.open("in/a.tar", "w") as tar:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, "../outside.png"
        for info in (link, tarfile.TarInfo("../escaped.png"), tarfile.TarInfo("fine.png")):
            tar.addfile(info, io.BytesIO())
    listed = archives.list_files(Path("in"))
    assert ([file.name for file in listed], dict(archives.read_each(listed))) == (["fine.png"], {0: b""})
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "a.tar"]

    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile("in/b.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("zeros.png", bytes(5_000_000))
    with refused("expands-too-far", "200 times"):
        archives.list_files(Path("in"))


def test_a_missing_file_is_downloaded_once_and_checked(monkeypatch):
    Path("site").mkdir()
    content = "".join(f"A1{i % 3} {'1 ' * 11}{20 + i % 9} {'1 ' * 7}{1 + i % 2}\n" for i in range(60)).encode()
    monkeypatch.setitem(published_tables.CHECKSUMS, "german.data", hashlib.sha256(content).hexdigest())
    monkeypatch.delenv("CCL_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    arguments = ["german", "data.cache_dir=cache"]
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory="site")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CCL_MIRROR", f"http://127.0.0.1:{server.server_port}")
        with refused("download-failed", "https://", "/german.data", "cache/datasets/german"):
            dataset(*arguments)
        Path("site/german.data").write_bytes(content[:-50])
        with refused("wrong-checksum"):
            dataset(*arguments)
        assert not list(Path("cache/datasets/german").iterdir())
        Path("site/german.data").write_bytes(content)
        assert len(dataset(*arguments).split) == 60
        server.shutdown()
    assert len(dataset(*arguments).split) == 60


def write_digits(libsvm=False):
    """Digit d is an image of grey level 20 d."""
    for folder in ("mnist", "usps"):
        Path("data", folder).mkdir(parents=True)
    digits = np.arange(30, dtype=np.uint8) % 10
    for name, array in (("images-idx3", (20 * digits).repeat(784).reshape(-1, 28, 28)), ("labels-idx1", digits)):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        Path(f"data/mnist/train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    levels = {d: f"{20 * d / 127.5 - 1:.4f}" for d in range(10)}
    if libsvm:
        lines = [" ".join([str(d + 1), *(f"{i + 1}:{level}" for i in range(256))]) for d, level in levels.items()]
        Path("data/usps/usps.bz2").write_bytes(bz2.compress("\n".join(lines).encode()))
    else:
        Path("data/usps/zip.train").write_text("".join(f"{d}.0000 {f'{v} ' * 256}\r\n" for d, v in levels.items()))


@pytest.mark.parametrize("libsvm", [False, True])
def test_digits_keep_their_pixels_labels_and_domains(libsvm):
    write_digits(libsvm)
    for preset, counts in (
        ("mnist-usps", {"MNIST": 30, "USPS": 10}),
        ("reverse-mnist", {"original": 30, "inverted": 30}),
    ):
        built = dataset(preset, "data.path=data")
        assert summarise(built)["groups"] == counts
        for row, pixels in built.inputs.images.decoded(16):
            level = 20 * built.tasks["digit"].codes[row]
            assert (
                pixels == (255 - level if built.groups.names[built.groups.codes[row]] == "inverted" else level)
            ).all()


@pytest.mark.parametrize(
    ("name", "spoil", "expected"),
    [
        ("mnist/train-images-idx3-ubyte.gz", lambda content: content[:-20], ["damaged-file", "train-images"]),
        (
            "mnist/train-labels-idx1-ubyte.gz",
            lambda content: gzip.decompress(content)[:-1],
            ["damaged-dataset", "train-labels"],
        ),
        ("usps/zip.train", lambda content: content[:-50], ["damaged-dataset", "zip.train, line 10"]),
    ],
)
def test_a_bad_file_of_digits_is_named(name, spoil, expected):
    write_digits()
    Path("data", name).write_bytes(spoil(Path("data", name).read_bytes()))
    with refused(*expected):
        dataset("mnist-usps", "data.path=data")


def test_office_leaves_the_dslr_domain_out():
    for domain, count in (("amazon", 3), ("webcam", 2), ("dslr", 1)):
        for thing in ("bike", "mug"):
            write_images(f"office31/{domain}/images/{thing}", [f"frame_{i:04d}.jpg" for i in range(count)])
    summary = summarise(dataset("office31", "data.path=."))
    assert summary["counts"]["object"]["train"] == {"amazon": {"bike": 3, "mug": 3}, "webcam": {"bike": 2, "mug": 2}}
    assert summary["dropped"][0]["rows"] == 2


def test_mtfl_draws_equal_groups_from_both_lists():
    write_images("MTFL/lfw", [f"{i}.jpg" for i in range(20)])
    lines = [f" lfw\\{i}.jpg {'1.5 ' * 10}{1 + i % 2} 1 {1 if i % 5 == 0 else 2} 3\r\n" for i in range(20)]
    Path("MTFL/training.txt").write_text("".join(lines[:14]) + " \r\n")
    Path("MTFL/testing.txt").write_text("".join(lines[14:]))
    built = dataset("mtfl", "data.path=MTFL", "data.options=null")
    assert summarise(built)["groups"] == {"glasses": 4, "no glasses": 4}
    assert built.source_rows[built.groups.codes == 0].tolist() == [0, 5, 10, 15]
    genders = np.array(built.tasks["gender"].names)[built.tasks["gender"].codes]
    np.testing.assert_array_equal(genders == "male", built.source_rows % 2 == 0)
    alike = dataset("mtfl", "data.path=MTFL", "data.options.share_of_women=0.333")
    assert summarise(alike)["counts"]["gender"]["train"] == dict.fromkeys(alike.groups.names, {"female": 1, "male": 2})  # noqa: RUF024


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("preset", "groups"),
    [
        ("mnist-usps", {"MNIST": 60_000, "USPS": 7291}),
        ("office31", {"amazon": 2817, "webcam": 795}),
        ("mtfl", {"glasses": 561, "no glasses": 561}),
    ],
)
def test_the_published_clustering_data_is_read(preset, groups):
    assert summarise(dataset(preset))["groups"] == groups


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("preset", "groups", "positives"),
    [
        ("adult", {"Female": 14_695, "Male": 30_527}, 11_208),
        ("compas", {"African-American": 3175, "Caucasian": 2103}, 5278 - 2483),
        ("crime", {"other": 842, "white": 1152}, 997),
        ("german", {"age<=25": 190, "age>25": 810}, 700),
        ("law-school", {"Non-White": 3307, "White": 17_491}, 18_505),
    ],
)
def test_the_published_tables_have_their_documented_counts_and_train(preset, groups, positives):
    run = train(preset, "train.max_steps=30", "eval.report=false", "eval.leakage=false")
    data, (task,) = read(run, "data.json"), read(run)["tasks"].values()
    assert (data["groups"], data["sensitive_is_input"]) == (groups, True)
    assert next(iter(dataset(preset).tasks.values())).codes.sum() == positives
    assert "label-leak" not in codes(data["warnings"])
    assert task["auc"]["low"] > 0.5
    if preset == "adult":
        assert data["rows"]["test"] == 15_060


@pytest.mark.real_data
def test_the_published_faces_are_read():
    utkface = dataset("utkface")
    assert summarise(utkface)["groups"] == {"other": 13_627, "white": 10_078}
    assert pd.Series(utkface.split).groupby(utkface.inputs.images.keys).nunique().max() == 1
    celeba = dataset("celeba")
    assert len(celeba.split) + sum(dropped.rows for dropped in celeba.dropped) == 202_599
    assert all(len(celeba.rows(split)) for split in Split)


@pytest.mark.real_data
def test_pacs_is_read():
    pacs = summarise(dataset("pacs-adapt"))
    assert list(pacs["groups"]) == ["art_painting", "cartoon", "photo", "sketch"]
    assert len(pacs["tasks"]["class"]) == 7


@pytest.mark.parametrize("top", ["", "all/"])
def test_folders_stand_in_for_a_sheet(top):
    rng = np.random.default_rng(0)
    for number, (part, site, kind) in enumerate(product(["train"] * 5 + ["val", "Test"], "ab", ["cat", "dog"])):
        (folder := Path(f"in/{top}{part}/{site}/{kind}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    arguments = ["images", "data.path=in", "data.sensitive=folder1", "data.label=folder2", "data.positive=dog"]
    data = dataset(*arguments)
    assert np.bincount(data.split).tolist() == [20, 4, 4]
    for file, group, label in zip(
        data.inputs.images.files, data.groups.codes, data.tasks["folder2"].codes, strict=True
    ):
        assert file.name.split("/")[-3:-1] == ["ab"[group], ["cat", "dog"][label]]
    assert dataset("images", f"data.path=in/{top}train/a", "data.label=folder").tasks["folder"].names
    next(Path("in").rglob("*.png")).rename("in/stray.png")
    with refused("uneven-folders", "stray.png"):
        dataset(*arguments)


@pytest.mark.real_data
def test_color_mnists_colour_is_its_ground_and_says_nothing_of_the_digit():
    data = dataset("color-mnist")
    grounds = np.array([pixels[0, 0] for pixels in data.inputs.images.pixels], float)
    np.testing.assert_allclose((grounds - grounds.mean(axis=0)) / grounds.std(axis=0), data.sensitive_values, atol=0.02)
    assert np.abs(pd.DataFrame(data.sensitive_values).groupby(data.tasks["digit"].codes).mean()).max(axis=None) < 0.06
