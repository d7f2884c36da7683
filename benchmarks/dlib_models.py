"""dlib's published face net and face detector, beside dlib's own CPU code on the same inputs.

It needs g++ and Debian's libdlib-dev and libopenblas-dev. Building dlib_models.cpp takes a minute, so the program
is kept in build/. Neither side's time includes making the input tensor.
"""

import subprocess
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from timing import header, race, restart_fairly, row, seconds

import nettk as nt

SOURCE = Path(__file__).with_suffix(".cpp")
PROGRAM = SOURCE.parents[1] / "build" / SOURCE.stem
MODELS = Path(find_spec("face_recognition_models").origin).with_name("models")
FACE_NET, DETECTOR = "dlib_face_recognition_resnet_model_v1.dat", "mmod_human_face_detector.dat"
CASES = {"face": FACE_NET, "faces": FACE_NET, "detector": DETECTOR}


def build():
    if not PROGRAM.exists() or PROGRAM.stat().st_mtime < SOURCE.stat().st_mtime:
        PROGRAM.parent.mkdir(exist_ok=True)
        options = ["-std=c++17", "-O3", "-march=native", "-ldlib", "-lopenblas", "-lpthread"]
        subprocess.run(["g++", SOURCE, "-o", PROGRAM, *options], check=True)


def compare(name, dlib, folder):
    def theirs():
        print(name, file=dlib.stdin, flush=True)
        dlib.stdout.readline()

    loading = seconds(lambda: nt.import_dlib(MODELS / CASES[name], device="cpu"))
    net = nt.import_dlib(MODELS / CASES[name], device="cpu")
    tensor, scaling = np.fromfile(folder / f"{name}.input", sep=" "), net.layers[0]
    x = np.float32(tensor[4:].reshape(tensor[:4].astype(int)) * scaling.std + scaling.mean[:, None, None])
    difference = abs(net(x).ravel() - np.fromfile(folder / f"{name}.txt", sep=" ")).max()
    times = race({"nettk": lambda: net(x), "dlib": theirs})
    figures = (f"{times[who] * 1e3:.1f}" for who in ("nettk", "dlib"))
    row(
        name,
        x.shape,
        f"{loading:.2f}",
        f"{difference:.1e}",
        *figures,
        f"{times['dlib'] / times['nettk']:.1f}",
    )


def main():
    build()
    warnings.filterwarnings("ignore", "nettk has no 'loss_mmod'")
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([PROGRAM, MODELS, folder], stdin=-1, stdout=-1, text=True) as dlib,
    ):
        dlib.stdout.readline()
        header("Model", "Input", "Loading (s)", "Largest difference", "nettk (ms)", "dlib (ms)", "Ratio")
        for name in CASES:
            compare(name, dlib, Path(folder))


if __name__ == "__main__":
    restart_fairly()
    main()
