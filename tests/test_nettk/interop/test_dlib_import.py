"""Nets that dlib 19.24 wrote, against the outputs that it gave."""

import re

import numpy as np
import pytest
from support import DATA, reference

import nettk as nt

XML = (DATA / "dlib_net_affine.xml").read_text()
REFERENCE = reference("dlib_net")


@pytest.fixture
def imported(tmp_path):
    def read(content, shape=(1, 8, 8)):
        (path := tmp_path / "net.xml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return nt.import_dlib(path, shape, pixels="float", device="numpy")

    return read


def xml(*layers):
    """From the input upwards. A pair is a tag or a skip with its id."""
    kinds = {"<input": "input", "<loss_": "loss"}
    lines = [
        f"<layer idx='{k}' type='{x[0]}' id='{x[1]}'/>"
        if isinstance(x, tuple)
        else f"<layer idx='{k}' type='{kinds.get(x[:6], 'comp')}'>\n{x}</layer>"
        for k, x in enumerate([*layers[::-1], "<input/>"])
    ]
    return "\n".join(["<net>", *lines, "</net>"])


def assert_dlibs_outputs(net):
    outputs = net(np.reshape(REFERENCE["test_inputs"], REFERENCE["test_shape"]))
    np.testing.assert_allclose(outputs.ravel(), REFERENCE["runs"][0]["test_logits_affine"], rtol=0, atol=1e-5)


def test_outputs_multipliers_and_loss(tmp_path):
    with pytest.warns(UserWarning, match='pass pixels="uint8"'):
        net = nt.import_dlib(DATA / "dlib_net_affine.xml", (1, 8, 8))
    assert_dlibs_outputs(net)
    for path, kind in ("con5", "con"), ("fc1", "fc"):
        expected = REFERENCE["multipliers"][kind]
        assert {name: getattr(net[path], name) for name in expected} == expected
    assert isinstance(net.loss, nt.SoftmaxCrossEntropy)
    assert [path for path, layer in net.select("*").items() if layer.frozen] == ["affine_con4"]
    net.save(tmp_path / "net.h5")
    assert_dlibs_outputs(nt.load(tmp_path / "net.h5"))


def test_unfreezing_what_stands_for_a_fixed_part_warns(imported):
    net = imported(XML)
    net.freeze("*")
    with pytest.warns(UserWarning, match="'affine_con4' .* will spoil .* import the .dat file"):
        net.unfreeze("*")


def test_every_layer_with_residuals_and_branches():
    net, dlib = nt.import_dlib(DATA / "dlib_layers.xml", (3, 8, 10), device="numpy"), reference("dlib_layers")
    images = np.reshape(dlib["pixels"], (3, 8, 10, 3)).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(net(images).ravel(), dlib["outputs"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode, axis", [("", 1), ("mode='channel_wise'", 1), ("mode='plane_wise'", 3)])
def test_softmax_in_each_of_dlibs_modes(mode, axis, imported):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    np.testing.assert_allclose(imported(xml(f"<softmax {mode}/>"), (3, 4, 5))(x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        XML.replace("\n", "\r\n"),
        XML.replace("\n", "\r"),
        XML.replace("\n", " "),
        XML.replace(" ", "\t").replace("'", '"'),
        "\ufeff" + XML,
        XML.encode("utf-16"),
        ("<?xml version='1.0' encoding='ISO-8859-1'?>\n<!-- réseau -->" + XML).encode("latin-1"),
        XML.replace(">\n>\n", ">\n").replace("0.310973644", "<!-- edited -->3.10973644E-01"),
        XML.replace(" use_bias='true'", ""),  # as older releases wrote it
        re.sub("<relu/>", "<relu disabled='false'/>", XML),
    ],
    ids=range(10),
)
def test_other_spellings_change_nothing(imported, content):
    assert_dlibs_outputs(imported(content))


def test_a_matrix_may_be_given_without_its_channel(imported):
    x = np.reshape(REFERENCE["test_inputs"], REFERENCE["test_shape"])
    np.testing.assert_array_equal(imported(XML, (8, 8))(x[:, 0]), imported(XML)(x))


def test_dropout_is_not_scaled_up(imported):
    net, ones = imported(xml("<dropout drop_rate='0.25'/>"), 400), np.ones((1, 400))
    np.testing.assert_allclose(net(ones), 0.75, rtol=1e-6)
    np.testing.assert_allclose(np.unique(net.backward(ones, ones)), [0, 1], rtol=1e-6)


def test_a_fused_convolution(imported):
    fused = XML.replace("<relu/>", "<relu disabled='true'/>")
    fused = re.sub(r"<affine_con>[^<]*", "<affine_con disabled='true'>", fused)
    fused = re.sub(r"(<con [^>]*use_bias='true')>", r"\1 use_relu='true'>", fused)
    net, x = imported(fused), np.random.default_rng(0).normal(size=(2, 1, 8, 8))
    assert [type(layer) for layer in net.layers] == [nt.Conv, nt.ReLU, nt.MaxPool, nt.Flatten, nt.Dense]
    np.testing.assert_array_equal(net(x, "con5_relu1"), np.maximum(imported(XML)(x, "con5"), 0))


def test_vectors_of_unequal_length_are_added_as_dlib_does(imported):
    fc = "<fc_no_bias num_outputs='1' learning_rate_mult='1' weight_decay_mult='1'>10 100</fc_no_bias>"
    net = imported(xml(("tag", 1), fc, "<add_prev tag='1'/>"), 2)
    np.testing.assert_array_equal(net([[1, 2]]), [[211, 2]])


def test_another_loss_is_named_and_left_out(imported):
    with pytest.warns(UserWarning, match="loss_ranking"):
        net = imported(XML.replace("<loss_multiclass_log/>", "<loss_ranking/>"))
    assert net.loss is None
    assert_dlibs_outputs(net)


POOL = "nr='3' nc='3' stride_y='1' stride_x='1' padding_y='1' padding_x='1'"
REFUSALS = {
    "layer 4, 'bn_con': .* running statistics.* `affine`": (DATA / "dlib_net.xml").read_text(),
    "layer 3, 'tril': nettk has no such layer": XML.replace("<relu/>", "<tril/>"),
    "takes 9 numbers from 60 on, of only 64": xml("<extract offset='60' k='1' nr='3' nc='3'/>"),
    "cannot multiply": xml(("tag", 1), f"<max_pool {POOL.replace('3', '10')}/>", "<mult_prev tag='1'/>"),
    "alpha is 2": xml("<elu alpha='2'/>"),
    "val must be above 0": xml("<multiply val='0'/>"),
    "attribute 'dilation'": xml(f"<max_pool {POOL} dilation='2'/>"),
    "lacks the attribute 'nr'": xml("<max_pool/>"),
    "the tag 7": xml("<add_prev tag='7'/>"),
    "document type": "<!DOCTYPE net [<!ENTITY a '1'>]>" + XML,
    "type declaration": ("<!DOCTYPE net>" + XML).encode("utf-16"),
    "not XML.*net_to_xml": XML[:-20],
    "it is not XML": b"",
    "must be a <net>": "<html/>",
    "idx='3'> is missing": re.sub(r"<layer idx='3'.*?</layer>", "", XML, flags=re.S),
    "other than numbers.*0,310973644": XML.replace("0.310973644", "0,310973644"),
    "not finite": XML.replace("0.310973644", "1e39"),
    "'fc': it has 2 numbers left": XML.replace("0.310973644", ""),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusals_say_why(imported, words):
    with pytest.raises(nt.FileFormatError, match=f"net.xml cannot be imported: .*{words}"):
        imported(REFUSALS[words])


@pytest.mark.parametrize("shape", [(1, 6, 6), (1, 10, 10), (3, 8, 8), 64])
def test_the_wrong_input_shape(imported, shape):
    with pytest.raises(ValueError, match="check input_shape"):
        imported(XML, shape)
