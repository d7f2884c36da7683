"""Pictures in a folder for each class, read through Pillow as they are needed."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from solvers.checks import Count, checked, warn

from ..extras import require

SUFFIXES = ".avif .bmp .gif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageFolder:
    """The pictures under `path`, labelled by the names of its subfolders. Other and hidden files are passed over.

    `x` acts as an array of shape (pictures, 3, rows, columns), with red, green and blue from 0 to 255. Each
    picture is scaled to cover `size`, a number or (rows, columns), and cut to that about its centre. `y` has
    the labels, and `paths` the files. One picture, or a folder without classes, gives an `x` to predict from.
    """

    def __init__(self, path: str | os.PathLike[str], size: int | Sequence[int]) -> None:
        size = checked("size", Count | tuple[Count, Count], size)
        require("PIL", "images", package="pillow")
        self._root = root = Path(path)
        entries = [] if root.is_file() else sorted(root.iterdir())
        folders = [x for x in entries if x.is_dir() and not _is_hidden(x.name)]
        found = [(file, folder.name) for folder in folders for file in _pictures(folder)]
        self._labels = np.array([label for _, label in found])
        self.paths = [file for file, _ in found] or ([root] if root.is_file() else _pictures(root))
        if not self.paths:
            raise ValueError(f"{path} has no pictures; their names must end in one of {', '.join(SUFFIXES)}")
        self.x = Pictures(self.paths, (size, size) if isinstance(size, int) else size)

    @property
    def y(self) -> np.ndarray:
        if not len(self._labels):
            raise ValueError(
                f"{self._root} has no pictures in subfolders; give each class one, as in cats/1.jpg"
            )
        if len(names := set(self._labels.tolist())) > 1 and set(map(str.lower, names)) <= SPLITS:
            warn(f"the classes in {self._root} are {sorted(names)}; if those are splits, open one of them")
        return self._labels

    def __len__(self) -> int:
        return len(self.paths)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _pictures(folder: Path) -> list[Path]:
    files = sorted(x for x in folder.rglob("*") if x.suffix.lower() in SUFFIXES and not x.is_dir())
    return [file for file in files if not any(map(_is_hidden, file.relative_to(folder).parts))]


class Pictures:
    """Files as an array that is read when it is indexed, like a dataset of h5py's."""

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(self, paths: Sequence[Path], size: Sequence[int]) -> None:
        self._paths, self.shape = np.array(paths, object), (len(paths), 3, *size)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) else (key,)
        paths = np.asarray(self._paths[first], object)
        pixels = np.empty((paths.size, *self.shape[1:]), self.dtype)
        for place, path in enumerate(paths.flat):
            pixels[place] = _read(path, *self.shape[2:])
        if first is ... or first is None:
            return pixels[key]
        places = slice(None) if isinstance(first, slice) else np.arange(paths.size).reshape(paths.shape)
        return pixels[(places, *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]

    def read_direct(self, destination: np.ndarray) -> None:
        """As in h5py. It is also how a trainer knows to read large data a part at a time."""
        destination[...] = self[:]


def _read(path: Path, rows: int, columns: int) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode == "F":
                raise ValueError("its pixels are floats, of no known range")
            if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
                levels = np.asarray(picture).clip(0, 65535)
                if 0 < levels.max() < 256:
                    warn(
                        f"{path} has no level over 255 of 65535, so it is read as black; save it with 8 bits"
                    )
                picture = Image.fromarray((levels >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                picture = Image.alpha_composite(
                    Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
                )
            fitted = ImageOps.fit(picture.convert("RGB"), (columns, rows), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the picture {path} cannot be read ({error}); mend or remove it") from error
    return np.asarray(fitted).transpose(2, 0, 1)
