"""Collections as they are published give the same dataset as a folder with a sheet."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import pytest
from PIL import Image

from ccl_dist import load
from ccl_dist.data.images import decode
from tests.helpers import ccl, dataset, refused, train
from tools.synthetic import image_folder

COMMON = ["images", "data.path=in", "data.sensitive=site", "data.label=bright", "data.positive=1"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A sheet with each image's bytes in it, and what a dataset makes of those images."""
    sheet = image_folder(tmp_path_factory.mktemp("plain"), 60)
    frame = pd.read_csv(sheet)
    frame["content"] = [(sheet.parent / name).read_bytes() for name in frame.file]
    return frame, facts(dataset(*COMMON, f"data.path={sheet.parent}", f"data.sheet={sheet}"))


def facts(data, task="bright"):
    """By its pixels, each image's group, label and split."""
    groups, labels = data.groups, data.tasks[task]
    return {
        pixels.tobytes(): (groups.names[groups.codes[row]], labels.names[labels.codes[row]], int(data.split[row]))
        for row, pixels in data.inputs.images.decoded(8)
    }


def thirds(frame):
    return [frame[start : start + 20].reset_index(drop=True) for start in (0, 20, 40)]


def write_files(files, archive=None):
    if archive is None:
        for name, content in files:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content)
        return
    Path(archive).parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:gz" if archive.endswith("gz") else "w") as tar:
        for name, content in files:
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))


def with_sidecars(part, folder=""):
    for row in part.itertuples():
        yield f"{folder}{row.Index:05}.png", row.content
        yield (
            f"{folder}{row.Index:05}.json",
            json.dumps({"site": row.site, "bright": row.bright, "a": {"b": [1]}}).encode(),
        )


def as_tar_shards(frame, names=("part-0.tar", "part-1.tar.gz", "part-2.tar")):
    for name, part in zip(names, thirds(frame), strict=True):
        write_files(with_sidecars(part), f"in/{name}")
    return []


def as_folders_with_sidecars(frame):
    for number, part in enumerate(thirds(frame)):
        write_files(with_sidecars(part, f"in/{number:05}/"))
    return []


def as_metadata(frame, folders=("a", "b", "c")):
    for folder, part in zip(folders, thirds(frame), strict=True):
        write_files((f"in/{folder}/{row}.png", content) for row, content in part.content.items())
        lines = part.assign(file_name=[f"{row}.png" for row in part.index])[["file_name", "site", "bright"]]
        lines[::-1].to_json(f"in/{folder}/metadata.jsonl", orient="records", lines=True)
    return []


def as_parquet(frame, names=("a", "b", "c"), is_struct=True):
    Path("in").mkdir()
    features = {"info": {"features": {"site": {"names": ["a", "b"], "_type": "ClassLabel"}}}}
    for name, part in zip(names, thirds(frame), strict=True):
        images = [{"bytes": content, "path": "0.png"} if is_struct else content for content in part.content]
        table = pa.table({"image": images, "site": (part.site == "b").astype(int), "bright": part.bright})
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), f"in/{name}.parquet", 7)
    return []


def as_sheets_in_their_folders(frame):
    for folder, part in zip("abc", thirds(frame), strict=True):
        write_files((f"in/{folder}/images/{row}.png", content) for row, content in part.content.items())
        part.assign(file=[f"{row}.png" for row in part.index]).drop(columns="content").to_csv(
            f"in/{folder}/labels.csv", index=False
        )
    return ["data.sheet=[in/a/labels.csv, in/b/labels.csv, in/c/labels.csv]"]


def as_unlike_sheets(frame, names=("one.csv", "two.xlsx")):
    write_files(zip("in/" + frame.file, frame.content, strict=True))
    frame = frame.drop(columns="content")
    frame[:40].to_csv(names[0], index=False, sep=";")
    frame[40:].rename(columns=str.upper).assign(note="x").iloc[:, ::-1].to_excel(names[1], index=False)
    return [f"data.sheet=[{', '.join(names)}]"]


def as_shards_with_one_sheet(frame):
    names = []
    for number, part in enumerate(thirds(frame)):
        write_files(((f"{row}.png", content) for row, content in part.content.items()), f"in/part-{number}.tar")
        names += [f"part-{number}{'.tar' * (number % 2)}/{row}.png" for row in part.index]
    frame.assign(file=names).drop(columns="content").to_csv("sheet.csv", index=False)
    return ["data.sheet=sheet.csv"]


def as_parquet_with_a_sheet(frame):
    as_parquet(frame)
    names = [f"{name}.parquet/{row}" for name in "abc" for row in range(20)]
    frame.assign(file=names).drop(columns="content")[::-1].to_csv("sheet.csv", index=False)
    return ["data.sheet=sheet.csv"]


LAYOUTS = [
    as_tar_shards,
    as_folders_with_sidecars,
    as_metadata,
    as_parquet,
    lambda frame: as_parquet(frame, is_struct=False),
    as_sheets_in_their_folders,
    as_unlike_sheets,
    as_shards_with_one_sheet,
    as_parquet_with_a_sheet,
]


@pytest.mark.parametrize("write", LAYOUTS)
def test_no_image_is_lost_or_mislabelled_though_names_repeat(plain, write):
    frame, expected = plain
    assert facts(dataset(*COMMON, *write(frame))) == expected


@pytest.mark.parametrize(
    ("write", "names", "split"),
    [
        (as_tar_shards, ("train-0.tar", "train-1.tar", "val-0.tar"), [0, 0, 1]),
        (as_metadata, ("test", "train", "validation"), [2, 0, 1]),
        (as_parquet, ("test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"), [2, 0, 0]),
        (as_unlike_sheets, ("label_train.csv", "label_val.xlsx"), [0, 0, 1]),
    ],
)
def test_files_that_are_named_after_a_split_give_it(plain, write, names, split):
    found, given = dataset(*COMMON, *write(plain[0], names)).split, np.repeat(split, 20)
    assert (found[given > 0] == given[given > 0]).all()
    assert not np.isin(found[given == 0], given[given > 0]).any()


def test_archives_that_are_named_after_a_split_give_it_without_any_sidecar(plain):
    for name, part in zip(("train-0", "train-1", "test-0"), thirds(plain[0]), strict=True):
        write_files(((f"{row.site}/{row.file[-10:]}", row.content) for row in part.itertuples()), f"in/{name}.tar")
    data = dataset("images", "data.path=in", "data.sensitive=folder")
    assert [split == 2 for split in data.split] == [file.path.name == "test-0.tar" for file in data.inputs.images.files]


@pytest.mark.parametrize("bytes_of_header", [0, 100])
def test_an_archive_that_is_cut_between_two_members_is_refused(plain, bytes_of_header):
    as_tar_shards(plain[0])
    path = Path("in/part-0.tar")
    with tarfile.open(path) as tar:
        end = tar.getmembers()[20].offset + bytes_of_header
    path.write_bytes(path.read_bytes()[:end])
    with refused("damaged-archive", "part-0.tar"):
        dataset(*COMMON)


def test_a_class_file_is_a_column_and_belongs_to_its_own_shard(plain):
    frame, expected = plain
    for number, part in enumerate(thirds(frame)):
        suffix = ["png", "jpg", "left.png"][number]  # so that only the other files' names repeat
        files = [(f"{row.Index}.{suffix}", row.content) for row in part.itertuples()]
        files += [(f"{row.Index}.cls", b"%d\n" % row.bright) for row in part.itertuples()]
        files += [(f"{row.Index}.json", json.dumps({"site": row.site}).encode()) for row in part.itertuples()]
        write_files(files, f"in/{number}.tar")
    assert facts(dataset(*COMMON, "data.label=cls"), "cls") == expected


def test_an_unpacked_archive_counts_once_and_another_image_of_a_members_name_is_kept(plain):
    files = [(f"{row}.png", content) for row, content in plain[0].content.items()]
    write_files(files, "in/all.tar")
    write_files((f"in/{name}", content) for name, content in files[:30])
    assert len(dataset("images", "data.path=in").split) == 60
    Image.new("RGB", (5, 5)).save("in/0.png")
    assert len(set(dataset("images", "data.path=in").inputs.images.keys)) == 61


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (
            lambda: write_files([("0.png", b"1"), ("0.png", b"2")], "in/twice.tar"),
            ["repeated-name", "twice.tar", "2 images"],
        ),
        (lambda: write_files([("x.png", b""), ("x.json", b"{")], "in/cut.tar"), ["bad-json", "cut.tar:x.json"]),
        (lambda: Path("in/far.tar").symlink_to("unmounted.tar"), ["dead-link", "far.tar"]),
        (lambda: Path("in/far").symlink_to("unmounted"), ["dead-link", "far"]),
        (lambda: Image.new("L", (9, 9)).save("in/bare.png"), ["missing-attribute", "bare.png", "site"]),
    ],
)
def test_a_fault_in_a_shard_is_named(plain, spoil, expected):
    as_tar_shards(plain[0])
    spoil()
    with refused(*expected):
        dataset(*COMMON)


def test_a_bare_name_that_several_shards_have_is_refused(plain):
    arguments = as_shards_with_one_sheet(plain[0])
    pd.read_csv("sheet.csv").assign(file="3.png").to_csv("sheet.csv", index=False)
    with refused("which-image", "line 2", "'3.png'", "part-0.tar/3.png, part-1.tar/3.png"):
        dataset(*COMMON, *arguments)


def test_an_image_that_one_sheet_lacks_is_not_taken_from_anothers_folder(plain):
    arguments = as_sheets_in_their_folders(plain[0])
    Path("in/b/images/3.png").unlink()
    with refused("bad-image", "b/labels.csv, line 5"):
        dataset(*COMMON, *arguments)


def test_a_sheet_whose_images_are_all_absent_does_not_take_anothers(plain):
    arguments = as_sheets_in_their_folders(plain[0])
    for folder in "bc":
        shutil.rmtree(f"in/{folder}/images")
    with refused("other-folders", "b/labels.csv, line 2", "absent"):
        dataset(*COMMON, *arguments)


@pytest.mark.parametrize(("sheet", "copies"), [("metadata.csv", [7]), ("labels.csv", range(60))])
def test_an_absent_image_is_not_replaced_by_its_namesake_in_a_subfolder(plain, sheet, copies):
    frame = plain[0].assign(file_name=[f"{row}.png" for row in range(60)])
    write_files((f"in/{row}.png", frame.content[row]) for row in range(60) if row != 7)
    write_files((f"in/thumbs/{row}.png", frame.content[0]) for row in copies)
    frame[["file_name", "site", "bright"]].to_csv(f"in/{sheet}", index=False)
    with refused("bad-image", "'7.png'", "no such image"):
        dataset(*COMMON, *[f"data.sheet=in/{sheet}"] * (sheet == "labels.csv"))


@pytest.mark.parametrize("write", [as_unlike_sheets, as_folders_with_sidecars])
def test_a_dead_link_is_an_absent_image_until_its_disk_is_back(plain, write):
    arguments, link = [*COMMON, *write(plain[0])], next(Path("in").rglob("*.png"))
    shutil.move(link, "away.png")
    link.symlink_to(Path("disk.png").absolute())
    with refused("bad-image", "a link"):
        dataset(*arguments)
    assert len(dataset(*arguments, "data.on_bad_image=drop").split) == 59
    shutil.move("away.png", "disk.png")
    assert facts(dataset(*arguments, "data.on_bad_image=drop")) == plain[1]


@pytest.mark.parametrize(
    ("codes", "is_read"), [([0, 1, 2], True), ([0.0, 1.0, 2.0], True), ([0, 1, 1], False), ([1, 2, 3], False)]
)
def test_a_split_may_be_coded_if_the_codes_are_plain(plain, codes, is_read):
    arguments = [*COMMON, *as_unlike_sheets(plain[0].assign(split=codes * 20)), "data.split_column=split"]
    if is_read:
        assert dataset(*arguments).split.tolist() == [0, 1, 2] * 20
    else:
        with refused("bad-split"):
            dataset(*arguments)


@pytest.mark.parametrize("write", [as_tar_shards, as_parquet, as_metadata])
def test_a_model_trains_on_shards_and_embeds_them_with_their_columns(plain, image_run, write):
    frame, _ = plain
    run = train(*image_run, "data.sheet=null", *COMMON[1:], *write(frame), "train.max_steps=1")
    assert ccl("embed", run, "in", "--keep", "site", "--out", "x.npy") == 0
    distances = np.abs(np.load("x.npy")[:, None] - load(run).embed(list(frame.content))).max(axis=2)
    rows, listing = distances.argmin(axis=1), pd.read_csv("x.files.csv")
    assert (sorted(rows), distances.min(axis=1).max()) == (list(range(60)), pytest.approx(0, abs=1e-5))
    assert (listing.site.tolist(), listing.file.is_unique) == (frame.site[rows].tolist(), True)


def test_a_whole_path_in_one_of_several_sheets_means_that_file(plain):
    arguments = as_sheets_in_their_folders(plain[0])
    first, second = (pd.read_csv(f"in/{folder}/labels.csv") for folder in "ab")
    pd.concat([first[1:], second[:1].assign(file="b/images/0.png")]).to_csv("in/a/labels.csv", index=False)
    pd.concat([second[1:], first[:1].assign(file="a/images/0.png")]).to_csv("in/b/labels.csv", index=False)
    shutil.move("in/a/images/1.png", "in/a/1.png")
    assert facts(dataset(*COMMON, *arguments)) == plain[1]


def test_an_archive_and_loose_files_of_the_same_names_and_sizes_keep_their_own_labels():
    def bitmap(grey):
        Image.new("L", (8, 8), grey).save(content := io.BytesIO(), "BMP")
        return content.getvalue()

    for site, folder, archive in (("a", "in/", None), ("b", "", "in/more.tar")):
        files = [(f"{folder}{number}.bmp", bitmap(number + 100 * (site == "b"))) for number in range(20)]
        lines = "file_name,site\n" + "".join(f"{number}.bmp,{site}\n" for number in range(20))
        write_files([*files, (f"{folder}metadata.csv", lines.encode())], archive)
    data = dataset("images", "data.path=in", "data.sensitive=site")
    greys = {int(pixels[0, 0, 0]): data.groups.codes[row] for row, pixels in data.inputs.images.decoded(8)}
    assert greys == {number + 100 * group: group for number in range(20) for group in (0, 1)}


def test_archives_that_repeat_their_folders_still_give_the_split(plain):
    for number, part in enumerate(thirds(plain[0])):
        names = [f"{'test' if row < 5 else 'train'}/{'xy'[row % 2]}/{row}.png" for row in part.index]
        write_files(zip(names, part.content, strict=True), f"in/{number}.tar")
    data = dataset("images", "data.path=in", "data.sensitive=folder1", "data.label=folder2")
    assert [split == 2 for split in data.split] == ["/test/" in file.name for file in data.inputs.images.files]
    assert (data.groups.names, sorted(data.tasks["folder2"].names)) == (("0", "1", "2"), ["x", "y"])


def test_a_stray_picture_hides_no_parquet_file_and_a_hash_is_no_image(plain):
    as_parquet(plain[0])
    Image.new("L", (9, 9)).save("in/banner.png")
    with refused("mixed-collection", "a.parquet", "banner"):
        dataset(*COMMON)
    shutil.rmtree("in")
    as_folders_with_sidecars(plain[0])
    pd.DataFrame({"md5": [b"0123456789abcdef"]}).to_parquet("in/hashes.parquet")
    assert facts(dataset(*COMMON)) == plain[1]


def test_numbered_parquet_files_are_not_taken_for_people(plain):
    Path("in").mkdir()
    for number in range(30):
        rows = plain[0][2 * number : 2 * number + 2]
        pq.write_table(
            pa.table({"image": rows.content, "site": rows.site, "bright": rows.bright}),
            f"in/{number:05}-of-00030.parquet",
        )
    assert len(set(dataset(*COMMON).ids)) == 60
    assert len(dataset(*COMMON, "data.sensitive=folder").groups.names) == 30


def test_a_decoder_that_is_missing_is_not_remembered_as_the_files_fault(monkeypatch):
    write_files(
        (f"in/{number}.dcm", dicom(RAMP + 50 * number * (RAMP == 500).astype(np.uint16))) for number in range(30)
    )
    with monkeypatch.context() as patch, refused("not-installed", "pip install"):
        patch.setattr("pydicom.pixels.get_decoder", lambda _: SimpleNamespace(is_available=False))
        dataset("images", "data.path=in", "data.on_bad_image=drop")
    assert len(dataset("images", "data.path=in").split) == 30


def dicom(pixels, kind="MONOCHROME2", bits=12, **tags):
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, kind, bits)
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.update(tags)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


RAMP = np.tile(np.array([0, 500, 1000, 1025, 1050, 1100, 2000, 4000], np.uint16), (8, 1))
CT = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": [50, 900], "WindowWidth": [101, 9]}


@pytest.mark.parametrize(
    ("content", "greys"),
    [
        (dicom(RAMP), [0, 32, 64, 65, 67, 70, 128, 255]),
        (dicom(RAMP, "MONOCHROME1"), [255, 223, 191, 190, 188, 185, 128, 0]),
        (dicom(RAMP, **CT), [0, 0, 1, 65, 129, 255, 255, 255]),
        (dicom(RAMP, "MONOCHROME1", **CT), [255, 255, 254, 190, 126, 0, 0, 0]),
        (
            dicom(RAMP.astype(np.int16) - 1000, bits=16, WindowCenter=50, WindowWidth=101),
            [0, 0, 1, 65, 129, 255, 255, 255],
        ),
        (dicom(np.dstack([(RAMP // 16).astype(np.uint8)] * 3), "RGB", 8), [0, 31, 62, 64, 65, 68, 125, 250]),
        (dicom(RAMP, RescaleSlope="", RescaleIntercept=""), [0, 32, 64, 65, 67, 70, 128, 255]),
        (dicom(RAMP, WindowCenter=0, WindowWidth=0), [0, 32, 64, 65, 67, 70, 128, 255]),
        (dicom(RAMP, **CT, VOILUTFunction=""), [0, 0, 1, 65, 129, 255, 255, 255]),
    ],
    ids=[
        "own range",
        "inverted",
        "rescaled window",
        "inverted window",
        "signed",
        "colour",
        "no scale",
        "no width",
        "no function",
    ],
)
def test_dicom_is_shown_as_a_viewer_shows_it(content, greys):
    np.testing.assert_allclose(decode(content, 8), np.broadcast_to(np.array(greys)[:, None], (8, 8, 3)), atol=1)


def test_dicom_files_need_no_suffix_and_a_film_is_a_bad_image():
    rng = np.random.default_rng(0)
    names = [f"in/IM{number:04}" if number % 3 else f"in/1.2.840.{number}" for number in range(29)]
    write_files(
        (name, dicom(rng.integers(4000, size=(8, 8), dtype=np.uint16)))
        for name in [*names, "in/DICOMDIR", "in/a.dcm", "in/b.IMA"]
    )
    Path("in/LICENSE").write_text("none")
    assert len(dataset("images", "data.path=in").split) == 31
    Path("in/film.dcm").write_bytes(dicom(np.stack([RAMP] * 3)))
    with refused("bad-image", "film.dcm", "3 frames"):
        dataset("images", "data.path=in")
