"""Nets that dlib serialized, against the outputs that it gave; and the same files damaged."""

import bz2
import json
import sys

import numpy as np
import pytest
from support import DATA, reference, run_python
from support.dlib_files import FOLDER, SHAPE, noise, numbers, pictures, published

import nettk as nt
import solvers
from nettk.tools import cli

FACE_NET = "dlib_face_recognition_resnet_model_v1"


def imported(name, shape=SHAPE, **options):
    return nt.import_dlib(FOLDER / name, shape, **{"pixels": "float", "device": "numpy"} | options)


def assert_dlibs_outputs(net, x, name):
    np.testing.assert_allclose(net(x).reshape(len(x), -1), numbers(name), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["repeats", "uncleaned"])
@pytest.mark.parametrize("is_told", [False, True])
def test_residuals_and_repeats_with_their_statistics(name, is_told):
    net = imported(f"{name}.dat", wiring=FOLDER / f"{name}.xml" if is_told else None)
    assert_dlibs_outputs(net, noise(4), name)


@pytest.mark.parametrize("name", ["dlib_net", "dlib_net_affine"])
def test_a_trained_net_and_its_multipliers(name):
    dlib, net = reference("dlib_net"), nt.import_dlib(DATA / f"{name}.dat", (1, 8, 8), pixels="float")
    outputs = net(np.reshape(dlib["test_inputs"], dlib["test_shape"]))
    np.testing.assert_allclose(outputs.ravel(), dlib["runs"][0]["test_logits_affine"], rtol=0, atol=1e-5)
    for path, kind in ("con5", "con"), ("fc1", "fc"):
        assert {key: getattr(net[path], key) for key in dlib["multipliers"][kind]} == dlib["multipliers"][
            kind
        ]


@pytest.mark.parametrize("suffix", ["dat", "xml"])
def test_8_bit_pixels_are_divided_by_256_and_never_silently_left(suffix):
    x = (128 + 127 * noise(4)).astype(np.uint8)
    assert_dlibs_outputs(imported(f"pixels.{suffix}", pixels="uint8"), x, "pixels")
    with pytest.warns(UserWarning, match='divided it by 256, so pass pixels="uint8"'):
        assert_dlibs_outputs(
            imported(f"pixels.{suffix}", None, pixels=None), x.reshape(4, 48) / 256, "pixels"
        )


@pytest.mark.parametrize("name", ["branches", "crossing", "heads", "version20"])
def test_any_wiring_from_the_xml(name, tmp_path):
    for net in imported(f"{name}.xml"), imported(f"{name}.dat", wiring=FOLDER / f"{name}.xml"):
        assert_dlibs_outputs(net, noise(4) * (4 if name == "branches" else 1), name)
    net.save(tmp_path / "net.h5")
    assert nt.load(tmp_path / "net.h5", device="numpy").summary() == net.summary()


def test_a_head_that_the_output_does_not_need_is_kept():
    net = imported("heads.dat", wiring=FOLDER / "heads.xml")
    assert net(noise(4), "fc3").shape == (4, 2)


@pytest.mark.parametrize("suffix", ["dat", "xml"])
def test_embeddings_and_their_positions(suffix):
    tokens = np.floor(5.5 + 5 * noise(4))[:, 0, :, 0]  # dlib reads a matrix's first column
    assert_dlibs_outputs(imported(f"tokens.{suffix}", 8, pixels=None), tokens, "tokens")
    with pytest.raises(nt.FileFormatError, match="input_shape must be the number of tokens"):
        imported(f"tokens.{suffix}")


def test_the_face_detector_gives_dlibs_scores_for_images_of_any_size():
    with pytest.warns(UserWarning, match="no 'loss_mmod', so the net gives raw outputs"):
        net = nt.import_dlib(published("mmod_human_face_detector"))
    assert net.input_shape == (3, None, None) and net(pictures(1, 100)[..., :61]).shape == (1, 1, 9, 5)
    np.testing.assert_allclose(net(pictures(1, 100)).ravel(), numbers("scores")[0], rtol=0, atol=1e-4)


def test_what_is_ambiguous_asks_for_the_right_wiring():
    with pytest.raises(nt.FileFormatError, match=r"layer \d+, 'concat': .*net_to_xml.*wiring="):
        imported("branches.dat")
    for wrong in "uncleaned.xml", "repeats.dat":
        with pytest.raises(nt.FileFormatError, match=f"wiring must be .*{wrong} is not"):
            imported("repeats.dat", wiring=FOLDER / wrong)


def test_the_face_net_gives_dlibs_embedding_and_survives_unfreezing():
    net, x = nt.import_dlib(published(FACE_NET), device="numpy"), pictures(1, 150)
    assert_dlibs_outputs(net, x, "face")
    before, two = net(x), np.concatenate([x, x[..., ::-1]])
    net.freeze("*")
    net.unfreeze("*")
    assert (net.loss.margin, net.loss.threshold) == pytest.approx((0.04, 0.6))
    trainer = nt.Trainer(net, solvers.SGD(1e-5))
    distance = np.linalg.norm(np.subtract(*net(two)))
    net.loss = nt.MetricLoss(0.04, 0.05)
    losses = [trainer.step(two, ["one", "one"]) for _ in range(2)]
    assert losses[0] == pytest.approx(
        distance - 0.01, abs=1e-5
    )  # so training sees the net that inference does
    assert losses[1] < losses[0] and np.linalg.norm(net(x) - before) < 0.1


def test_dlibs_start_for_a_whole_net():
    net = nt.Net(
        [nt.Conv(40, 3), nt.BatchNorm(), nt.ConvTranspose(5, 2), nt.Flatten(), nt.Dense(30)], (10, 4, 4)
    )
    nt.initialize_like_dlib(net)
    arrays = net.state_dict()
    for path, fans in ("conv1", 90 + 40), ("convtranspose1", 160 + 5), ("dense1", 45 + 30):
        assert 0.99 < abs(arrays[f"{path}.weight"]).max() / np.sqrt(6 / fans) <= 1
        assert not arrays[f"{path}.bias"].any()
    assert (arrays["batchnorm1.weight"] == 1).all()


def test_the_command_line(tmp_path, capsys):
    assert (
        cli.main(["info", str(FOLDER / "branches.dat")])
        == cli.main(["info", str(FOLDER / "repeats.xml")])
        == 0
    )
    assert "A dlib net" in capsys.readouterr().out
    assert cli.main(["info", "--json", str(FOLDER / "residual_adam.sync")]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["steps"], facts["layers"][-2]["path"], facts["layers"][-2]["lr_mult"]) == (4, "fc1", 0.5)
    export = ["export", str(FOLDER / "repeats.dat"), str(tmp_path / "net.h5"), "--pixels", "float"]
    assert cli.main([*export, "--input-shape", "1,8,6"]) == 0
    assert_dlibs_outputs(nt.load(tmp_path / "net.h5", device="numpy"), noise(4), "repeats")


REPEATS = (FOLDER / "repeats.dat").read_bytes()
HEAD = b"\1\1\1\x14loss_multiclass_log_"
FORGED = {
    "at byte 4,9.*cut short": REPEATS[:-20],
    "compressed; unpack it with bunzip2": bz2.compress(REPEATS),
    "layer 1 holds a number that is not finite": REPEATS[:-110] + b"\xff" * 8 + REPEATS[-102:],
    "limit of 20,000 layers": HEAD + b"\1\2" * 10**6,
    "at byte 31, there is no net": HEAD + b"\1\1\4\xff\xff\xff\x7f",
    "at byte .* more bytes are needed": REPEATS.replace(b"con_5\1\2\1", b"con_5\1\2\7\1\1\1\1\1\1", 1),
    "the layer 'con_9'": REPEATS.replace(b"con_5", b"con_9"),
}


@pytest.mark.parametrize("words", FORGED)
def test_a_damaged_file_is_refused(words, tmp_path):
    (tmp_path / "net.dat").write_bytes(FORGED[words])
    with pytest.raises(nt.FileFormatError, match=f"net.dat cannot be imported: .*{words}"):
        imported(tmp_path / "net.dat")


@pytest.mark.parametrize("name", ["shape_predictor_5_face_landmarks", "shape_predictor_68_face_landmarks"])
def test_another_kind_of_model_is_refused(name, capsys):
    with pytest.raises(nt.FileFormatError, match="at byte .* holds something else"):
        nt.import_dlib(published(name))
    assert cli.main(["info", str(published(name))]) == 1 and "holds something else" in capsys.readouterr().err


def test_a_dlib_user_is_told_what_to_do(tmp_path, capsys):
    with pytest.raises(nt.FileFormatError, match="if it is a net from dlib, use nt.import_dlib"):
        nt.load(FOLDER / "repeats.dat")
    assert cli.main(["export", str(FOLDER / "pixels.dat"), str(tmp_path / "net.npz")]) == 0
    assert f"nettk: warning: {FOLDER / 'pixels.dat'} does not say" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs caps on memory and time")
def test_fuzzing_finds_only_clear_refusals(tmp_path):
    assert "refused" in run_python("-m", "support.dlib_fuzzing", 600, cwd=tmp_path)
