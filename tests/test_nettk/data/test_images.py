"""A folder of pictures, in the forms that cameras, scanners and editors leave them."""

import sys

import numpy as np
import pytest
from PIL import Image
from support import snapshot

import nettk as nt
import solvers
from nettk.data import feed
from nettk.data.images import ImageFolder

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = RGB[..., :1].repeat(3, 2)
IS_SHOWN = (np.arange(6) < 3)[:, None]


def turned():
    (exif := Image.Exif())[0x0112] = 6  # to be turned clockwise when shown
    return Image.fromarray(np.rot90(RGB)), {"exif": exif}


# file: (the picture and how it is saved, what should be read)
FORMS = {
    "PLAIN.PNG": ((Image.fromarray(RGB), {}), RGB),
    "grey.bmp": ((Image.fromarray(RGB[..., 0]), {}), GREY),
    "deep.png": ((Image.fromarray(RGB[..., 0] * np.uint16(257)), {}), GREY),
    "deep.pgm": ((Image.fromarray(RGB[..., 0] * np.int32(257)), {}), GREY),
    "deep.tif": ((Image.fromarray((RGB[..., 0] * np.uint16(257)).astype(">u2")), {}), GREY),
    "palette.gif": ((Image.fromarray(RGB).quantize(), {}), RGB),
    "turned.png": (turned(), RGB),
    "turned.tiff": (turned(), RGB),
    "see-through.png": (
        (Image.fromarray(np.dstack([RGB, np.broadcast_to(np.uint8(IS_SHOWN * 255), (4, 6, 1))])), {}),
        np.where(IS_SHOWN, RGB, 255),
    ),
    "wide.png": ((Image.fromarray(np.pad(RGB, [(0, 0), (2, 2), (0, 0)])), {}), RGB),
}


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


@pytest.mark.parametrize("name", FORMS)
def test_a_picture_is_read_as_it_is_shown(name, tmp_path):
    (picture, options), expected = FORMS[name]
    save(tmp_path / "cats" / name, picture, **options)
    np.testing.assert_array_equal(ImageFolder(tmp_path, (4, 6)).x[0], expected.transpose(2, 0, 1))


@pytest.fixture
def folder(tmp_path):
    for k, name in enumerate(
        ["dog/b.JPG", "dog/a.jpeg", "café/2019/c.png", "café/d.png", "dog/.cache/e.png", "f.png"]
    ):
        save(tmp_path / name, Image.fromarray(RGB + k))
    for name in "dog/._a.jpeg", "dog/Thumbs.db", "dog/notes.txt", "__MACOSX/a.jpeg", "empty/.DS_Store":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("no picture")
    return tmp_path


def test_stray_files_are_passed_over_and_x_acts_as_an_array(folder):
    pictures = ImageFolder(folder, 3)
    assert [path.name for path in pictures.paths] == ["c.png", "d.png", "a.jpeg", "b.JPG"]
    assert pictures.y.tolist() == ["café", "café", "dog", "dog"] and len(pictures) == 4
    assert (whole := np.asarray(pictures.x)).shape == pictures.x.shape == (4, 3, 3, 3)
    for key in np.s_[-1, 1:, [3, 0], pictures.y == "dog", (..., 0), (2, 1), (slice(2), 0)]:
        np.testing.assert_array_equal(pictures.x[key], whole[key])
    for key in np.s_[[3, 0], [0, 1]], np.s_[1, :, [0, 2]], np.s_[None, 1]:
        np.testing.assert_array_equal(pictures.x[key], whole[key], strict=True)


@pytest.mark.parametrize("is_large", [False, True])
def test_it_trains_as_an_array_does(folder, is_large, monkeypatch):
    def trained(x):
        net = nt.Net([nt.Flatten(), nt.Dense(2)], (3, 3, 3), nt.SoftmaxCrossEntropy(), device="numpy")
        (trainer := nt.Trainer(net, solvers.Adam(), batch_size=2)).fit(
            x, pictures.y, epochs=2, progress=False
        )
        return snapshot(trainer), net.predict(x).tolist()

    if is_large:
        monkeypatch.setattr(feed, "WHOLE", 1)
        monkeypatch.setattr(feed, "WINDOW", 1)
    pictures = ImageFolder(folder, 3)
    assert trained(pictures.x) == trained(pictures.x[:])


@pytest.mark.parametrize("length", [0, 20, 60])
def test_a_broken_picture_is_named_when_it_is_needed(folder, length):
    path = folder / "café" / "d.png"
    path.write_bytes(path.read_bytes()[:length])
    x = ImageFolder(folder, 3).x
    assert x[2:].any()
    with pytest.raises(ValueError, match=r"d\.png cannot be read"):
        x[:]


def test_new_pictures_are_read_alike_but_have_no_labels(folder):
    dogs, labelled = ImageFolder(folder / "dog", 3), ImageFolder(folder, 3)
    np.testing.assert_array_equal(dogs.x, labelled.x[2:])
    np.testing.assert_array_equal(ImageFolder(folder / "dog" / "b.JPG", 3).x, labelled.x[3:])
    with pytest.raises(ValueError, match="no pictures in subfolders"):
        print(dogs.y)


def test_a_folder_without_pictures_and_a_missing_pillow(folder, monkeypatch):
    with pytest.raises(ValueError, match="empty has no pictures"):
        ImageFolder(folder / "empty", 3)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match="pip install pillow"):
        ImageFolder(folder, 3)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_a_deep_picture_that_holds_only_8_bits_is_not_blackened_in_silence(dtype, tmp_path):
    Image.fromarray(np.full((4, 4), 200, dtype)).save(tmp_path / "dim.tif")
    with pytest.warns(UserWarning, match="dim.tif has no level over 255"):
        assert not nt.ImageFolder(tmp_path, 4).x[0].any()


@pytest.mark.filterwarnings("error::UserWarning")
def test_splits_that_would_be_taken_for_classes_are_pointed_out(tmp_path):
    for folder in ("train/car", "train/train", "Val/car"):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(RGB).save(tmp_path / folder / "1.png")
    assert ImageFolder(tmp_path / "train", 4).y.tolist() == ["car", "train"]
    with pytest.warns(UserWarning, match="if those are splits"):
        assert ImageFolder(tmp_path, 4).y.tolist() == ["Val", "train", "train"]
