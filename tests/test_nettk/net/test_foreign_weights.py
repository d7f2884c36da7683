"""Weights in the forms that PyTorch and safetensors give them."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import nettk as nt


def dense(*names):
    return nt.Net([nt.Dense(3, bias=False, name=name) for name in names], 3, device="numpy")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64])
@pytest.mark.parametrize(
    "source",
    [
        nn.Module.state_dict,
        nn.Module.named_parameters,
        lambda model: dict(model.named_parameters()),
        lambda model: model.state_dict().items(),
    ],
)
def test_tensors_of_any_floating_type_load_from_mappings_and_pairs(dtype, source):
    model, net = nn.Sequential(nn.Linear(3, 3, bias=False)).to(dtype), dense("0")
    net.load_state_dict(source(model))
    np.testing.assert_array_equal(net.state_dict()["0.weight"], model[0].weight.detach().float())


@pytest.mark.parametrize(
    "names, rename", [("ab", None), ("a", None), ("b", None), ("c", {"a": "c", "b": "c"}), ("b", {"a": None})]
)
def test_a_tied_tensor_loads_under_whichever_of_its_names_the_net_has(names, rename, tmp_path):
    layer, net = nn.Linear(3, 3, bias=False), dense(*names)
    save_model(nn.ModuleDict({"a": layer, "b": layer}), tmp_path / "tied.safetensors", {"format": "pt"})
    assert net.load_weights(tmp_path / "tied.safetensors", rename).skipped == []
    for weight in net.state_dict().values():
        np.testing.assert_array_equal(weight, layer.weight.detach())


def test_a_type_that_numpy_lacks_may_be_dropped_or_skipped(tmp_path):
    tensors = {"a.weight": torch.eye(3), "b.weight": torch.eye(3).to(torch.float8_e4m3fn)}
    save_file(tensors, path := tmp_path / "mixed.safetensors")
    assert dense("a").load_weights(path, {"b": None}) == (["a.weight"], [])
    assert dense("a").load_weights(path, strict=False) == (["a.weight"], ["b.weight"])
    with pytest.raises(nt.FileFormatError, match=r"'b\.weight' has the type F8_E4M3"):
        dense("a", "b").load_weights(path)


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "Attention"])
def test_recurrent_and_attention_weights_load_under_pytorchs_own_names(kind):
    torch.manual_seed(0)
    x, is_attention = torch.randn(2, 5, 4), kind == "Attention"
    theirs = (nn.MultiheadAttention if is_attention else getattr(nn, kind))(4, 2, batch_first=True)
    net = nt.Net([getattr(nt, kind)(2, name="mix")], (5, 4), device="numpy")
    assert not net.load_state_dict(nn.ModuleDict({"mix": theirs}).state_dict()).skipped
    np.testing.assert_allclose(net(x), theirs(*[x] * (3 if is_attention else 1))[0].detach(), atol=1e-6)


def test_a_second_level_of_a_recurrent_layer_is_not_dropped_in_silence():
    net = nt.Net([nt.GRU(2, name="mix")], (5, 4), device="numpy")
    with pytest.raises(ValueError, match="'mix.weight_ih_l1' is not in this net"):
        net.load_state_dict(nn.ModuleDict({"mix": nn.GRU(4, 2, num_layers=2)}).state_dict())
