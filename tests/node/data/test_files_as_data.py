"""Image folders, .npz files and torchvision's data sets: training with no code at all."""

import gzip
import io
import shutil
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin
from support import REPOSITORY

import difffl
from difffl.node.config.topology_file import parse_topology
from difffl.node.data import mnist, pool
from difffl.node.data.sources import Source
from difffl.node.errors import Mistake

PAIR = {"nodes": ["a", "b"], "edges": [["a", "b"]]}
SHADES = {"dark": 30, "grey": 128, "hell ü": 230}
FASHION = Path("/usr/share/datasets/fashion-mnist")


def load(folder, id="a", model="mlp", loss="cross_entropy", **data):
    return Source(
        parse_topology(PAIR | {"model": model, "training": {"loss": loss}, "data": data}, folder / "net.json")
    ).load(id)


def write_images(folder, names):
    rng = np.random.RandomState(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for at, (mode, suffix) in enumerate(
            [("RGB", "JPG"), ("L", "png"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "jpeg")] * 4
        ):
            pixels = SHADES[name] + rng.randint(-20, 20, (*rng.randint(5, 40, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(folder / name / f"{at}.{suffix}")
        for litter in (".DS_Store", "._0.JPG", "Thumbs.db"):
            (folder / name / litter).write_bytes(b"\0\0")
    (folder / ".DS_Store").touch()


def test_ordinary_image_folders_train_and_a_missing_class_shifts_no_label(site):
    write_images(site / "data/a", SHADES)
    write_images(site / "elsewhere", ["grey", "hell ü"])
    (site / "elsewhere/hell ü").rename(site / "elsewhere/Hell u\u0308")
    site.write(
        PAIR
        | {
            "nodes": ["a", {"id": "b", "data": "elsewhere"}],
            "model": "cnn",
            "data": {"source": "data/{id}", "labels": list(SHADES), "image_size": 12},
            "training": {"epochs": 10, "step_size": 0.05},
        }
    )
    assert "left out" not in site.launch().stderr
    assert [site.record(id)["samples"] for id in "ab"] == [48, 32]
    assert site.result()["accuracy"] == 1
    images = torch.stack([difffl.load_image(site / "data/a" / name / "0.JPG", 12) for name in SHADES])
    assert difffl.load_model(site / "run", "b")(images).argmax(1).tolist() == [0, 1, 2]


def test_the_test_set_is_given_or_held_out(tmp_path):
    write_images(tmp_path / "a", SHADES)
    write_images(tmp_path / "exam", ["grey"])
    settings = {"source": "{id}", "labels": list(SHADES), "image_size": 8}
    train, test, _ = load(tmp_path, **settings, test="exam")
    assert (len(train), test.tensors[1].tolist()) == (60, [1] * 20)
    train, test, _ = load(tmp_path, **settings, test_share=0.25)
    assert (len(train), len(test)) == (45, 15)
    assert len(torch.cat([train.tensors[0], test.tensors[0]]).unique(dim=0)) == 60
    assert torch.equal(test.tensors[0], load(tmp_path, **settings, test_share=0.25).test.tensors[0])


def _cache_nothing():
    pool.MAX_CACHED_BYTES = 0


def test_images_that_do_not_fit_in_memory_stream_to_the_same_model(site):
    for id in "ab":
        write_images(site / id, SHADES)
    site.write(
        PAIR | {"data": {"source": "./{id}", "labels": list(SHADES), "image_size": 8}, "training": {"epochs": 2}}
    )
    site.launch()
    site.launch(out="streamed", prepare=_cache_nothing)
    site.launch("--set", "data.workers=2", out="by workers", prepare=_cache_nothing)
    assert site.models() == site.models("streamed") == site.models("by workers")


def test_images_look_as_a_viewer_shows_them(tmp_path):
    def shade(image, **options):
        image.save(tmp_path / "image.png", **options)
        return (difffl.load_image(tmp_path / "image.png", 2)[0] * 0.229 + 0.485).mul(255).round().tolist()

    assert shade(Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))) == [[100, 100]] * 2
    assert shade(Image.new("RGBA", (2, 2))) == [[255, 255]] * 2
    turned = Image.Exif()
    turned[0x0112] = 6
    assert shade(Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), exif=turned) == [[3, 1], [4, 2]]


def red_levels(file, size):
    return (difffl.load_image(file, size)[0].double() * 0.229 + 0.485).numpy()


@pytest.mark.parametrize("name", ["scan.png", "scan.tif", "scan.pgm"])
def test_every_grey_level_of_a_deep_image_is_kept(tmp_path, name):
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(levels).save(tmp_path / name)
    np.testing.assert_allclose(red_levels(tmp_path / name, 64) * 65535, levels, atol=0.05)


def test_a_pgm_that_says_it_has_12_bits_reaches_white(tmp_path):
    (tmp_path / "scan.pgm").write_bytes(b"P5 2 2 4095 " + np.array([0, 1, 2048, 4095], ">u2").tobytes())
    np.testing.assert_allclose(red_levels(tmp_path / "scan.pgm", 2) * 4095, [[0, 1], [2048, 4095]], atol=0.05)


def test_deep_colour_that_would_lose_nearly_all_its_levels_is_refused(tmp_path):
    def write(highest):
        rows = b"\0" + np.array([highest, 0, 0], ">u2").tobytes()
        chunks = {b"IHDR": struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"IDAT": zlib.compress(rows), b"IEND": b""}
        with (tmp_path / "scan.png").open("wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            for kind, contents in chunks.items():
                PngImagePlugin.putchunk(file, kind, contents)
        return tmp_path / "scan.png"

    assert red_levels(write(65535), 1) == pytest.approx(1)
    with pytest.raises(Mistake, match=r"scan\.png.*upper 8 bits of 16-bit colour"):
        difffl.load_image(write(4095))


@pytest.mark.parametrize("name", ["photo.png", "photo.jpg", "photo.tif", "photo.webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_pillows(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(0, 240, 10, np.uint8).reshape(4, 6)).save(tmp_path / name, exif=exif)
    ImageOps.exif_transpose(Image.open(io.BytesIO((tmp_path / name).read_bytes()))).save(tmp_path / "upright.bmp")
    assert torch.equal(difffl.load_image(tmp_path / name, 6), difffl.load_image(tmp_path / "upright.bmp", 6))


def test_odd_exif_data_spoils_no_image(tmp_path):
    turned, text_for_a_number = struct.pack("<2HI4s", 0x0112, 3, 1, b"\6"), struct.pack("<2HI4s", 0x011A, 2, 3, b"72")
    image = Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8))
    for exif, shown in [
        (b"II*\0\x08\0\0\0\2\0" + turned + text_for_a_number + bytes(4), [[3, 1], [4, 2]]),
        (b"no TIFF header", [[1, 2], [3, 4]]),
        (b"II*\0", [[1, 2], [3, 4]]),
    ]:
        image.save(tmp_path / "photo.png", exif=b"Exif\0\0" + exif)
        assert (red_levels(tmp_path / "photo.png", 2) * 255).round().tolist() == shown


def test_mistakes_in_image_folders(tmp_path):
    write_images(tmp_path / "a", ["dark", "grey"])
    with pytest.raises(Mistake, match=r'need data.labels.*\["dark", "grey"\]'):
        load(tmp_path, source="{id}")
    with pytest.raises(Mistake, match=r'"grey" is not in data\.labels; did you mean "gray"'):
        load(tmp_path, source="{id}", labels=["dark", "gray"])
    with pytest.raises(Mistake, match="no data at"):
        load(tmp_path, "b", source="{id}", labels=list(SHADES))
    (tmp_path / "a/dark/torn.jpg").write_bytes((tmp_path / "a/dark/0.JPG").read_bytes()[:200])
    Image.fromarray(np.ones((2, 2), np.float32)).save(tmp_path / "a/grey/float.tif")
    with pytest.raises(Mistake, match=r"torn\.jpg: cannot be read as an image.*\n.*float\.tif.*no known range"):
        load(tmp_path, source="{id}", test="a", labels=list(SHADES))


X = np.arange(20).reshape(10, 2)
Y = np.arange(10) % 3


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X": np.asfortranarray(X.astype(">f8")), "y": Y.astype(float)[:, None]},
        {"arr_0": X.astype(np.float16), "arr_1": Y.astype(np.uint8)},
        {"x_train": X, "y_train": np.array(["Cat", "dog", "eel"])[Y]},
    ],
)
def test_arrays_as_people_save_them(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    inputs, targets = load(tmp_path, source="{id}.npz", test="a.npz", labels=["cat", "dog", "eel"]).train.tensors
    torch.testing.assert_close((inputs, targets), (torch.tensor(X).float(), torch.tensor(Y)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": X, "labels": Y}, "expected the arrays x and y, but it has features, labels"),
        ({"x": X, "y": Y[:9]}, "x has 10 rows and y has 9"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, "row 3 of x holds NaN"),
        ({"x": X.astype(object), "y": Y}, "holds Python objects"),
        ({"x": X, "y": Y / 2}, 'for regression, set training.loss to "mse"'),
        ({"x": X, "y": Y.astype(str)}, "data.labels"),
        ({"x": X[:0], "y": Y[:0]}, "x is empty"),
    ],
)
def test_mistakes_in_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(Mistake, match=message):
        load(tmp_path, source="{id}.npz")


@pytest.mark.parametrize("shape", [(24, 20, 3), (24, 20, 1), (24, 20, 4), (24, 24, 13)])
def test_float_images_reach_a_built_in_model_with_their_channels_first(tmp_path, shape):
    images = np.random.RandomState(0).rand(10, *shape).astype(np.float32)
    for saved in (images, images.transpose(0, 3, 1, 2)):
        np.savez(tmp_path / "a.npz", x=saved, y=Y)
        inputs, _ = load(tmp_path, model="cnn", source="{id}.npz", test="a.npz").train.tensors
        assert np.array_equal(inputs, images.transpose(0, 3, 1, 2))


def test_rgba_arrays_are_read_as_image_files_are(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(10, 9, 9, 4), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x=images, y=Y)
    Image.fromarray(images[0]).save(tmp_path / "first.png")
    inputs, _ = load(tmp_path, model="cnn", source="{id}.npz", test="a.npz").train.tensors
    torch.testing.assert_close(inputs[0], difffl.load_image(tmp_path / "first.png", 9))


def test_a_data_set_that_needs_scipy_says_so(tmp_path, monkeypatch):
    for method in ("download", "_check_integrity"):
        monkeypatch.setattr(f"torchvision.datasets.SVHN.{method}", lambda self: True)
    monkeypatch.setitem(sys.modules, "scipy", None)
    monkeypatch.delitem(sys.modules, "scipy.io", raising=False)
    with pytest.raises(Mistake, match="torchvision reads SVHN with scipy; install it"):
        load(tmp_path, source="torchvision:SVHN", root="cache")


def test_sites_that_see_different_classes_are_told_to_list_them(site):
    np.savez(site / "a.npz", x=X, y=Y)
    np.savez(site / "b.npz", x=X, y=Y % 2)
    site.write(PAIR | {"data": {"source": "{id}.npz"}, "training": {"epochs": 1}})
    assert "if the classes differ, set data.labels" in site.launch(status=2).stderr
    site.launch("--set", "data.labels=3", out="listed")


def test_one_file_can_be_partitioned_for_a_regression(site):
    x = np.random.RandomState(0).randn(1000, 3)
    np.savez(site / "all.npz", x=x[:900], y=x[:900] @ [1, -2, 0.5], x_test=x[900:], y_test=x[900:] @ [1, -2, 0.5])
    data = {"source": "all.npz", "split": "iid", "samples": 400}
    site.write(PAIR | {"data": data, "training": {"epochs": 5, "loss": "mse", "metrics": ["mae"]}})
    launch, result = site.launch(), site.result()
    errors = difffl.load_model(site / "run")(torch.tensor(x[900:]).float()).detach().numpy()[:, 0] - x[900:] @ [
        1,
        -2,
        0.5,
    ]
    assert result["accuracy"] is None
    assert result["metrics"] == pytest.approx(
        {"mae": np.abs(errors).mean(), "rmse": np.sqrt(np.mean(errors**2))}, rel=1e-4
    )
    assert result["metrics"]["rmse"] < 0.2
    assert "mean mae 0." in launch.stdout
    assert "accuracy" not in launch.stdout + launch.stderr


@pytest.mark.slow
def test_a_loss_of_torchs_does_not_broadcast_a_column_against_a_row(site):
    x = np.random.RandomState(0).randn(500, 3)
    np.savez(site / "a.npz", x=x, y=x @ [1, -2, 0.5])
    site.write({"nodes": ["a"], "edges": [], "data": {"source": "{id}.npz"}, "training": {"loss": "torch.nn:L1Loss"}})
    assert "mean loss" in site.launch("--set", "training.epochs=10").stdout
    assert site.result()["loss"] < 0.3  # Predicting the mean gives 1.8.


def _count_downloads():
    """torchvision's own loader, with the packaged files in place of its server."""
    from torchvision.datasets import mnist as theirs

    def fetch(url, download_root, filename, md5):
        with (Path(download_root).parent / "downloads").open("a") as log:
            log.write(f"{filename}\n")
        (Path(download_root) / filename).with_suffix("").write_bytes(
            gzip.decompress((mnist.FOLDER / filename).read_bytes())
        )

    theirs.download_and_extract_archive = fetch


@pytest.mark.slow
def test_a_torchvision_data_set_is_downloaded_once_and_matches_the_packaged_one(site):
    site.wire(PAIR | {"training": {"epochs": 1, "threads": 1}})
    words = ["--set", "data.source=torchvision:mnist", "--set", "data.root=cache"]
    for node in [site.node(id, *words, prepare=_count_downloads) for id in "ab"]:
        node.wait()
    assert len((site / "cache/MNIST/downloads").read_text().split()) == 4
    site.launch(out="packaged")
    assert site.models() == site.models("packaged")
    shutil.rmtree(site / "cache")


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_trains_on_the_main_graph(site):
    words = [
        "data.source=torchvision:FashionMNIST",
        f"data.root={FASHION}",
        "training.epochs=3",
        "training.test_every=3",
    ]
    site.run("difffl-launch", REPOSITORY / "topologies/fig1.json", "--out", "run", *(f"--set={each}" for each in words))
    assert site.result()["accuracy"] > 0.68
