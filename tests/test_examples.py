"""The examples at a small size, and every program in the README and the docs as it is printed."""

import gzip
import re
import shutil
import sys

import numpy as np
import pytest
from support import DATA, ROOT, need, run_python

sys.path.insert(0, str(ROOT / "examples"))

import digits  # noqa: E402
import fashion_mnist  # noqa: E402
import finetune  # noqa: E402


def figures(name, folder, *args):
    printed = run_python(ROOT / "examples" / f"{name}.py", *args, cwd=folder)
    return [float(number) for number in re.findall(r"(?:: |against )(\d+\.\d+)", printed)]


@pytest.fixture
def fashion():
    need(fashion_mnist.FOLDER.exists(), "needs Debian's dataset-fashion-mnist")


@pytest.fixture
def published():
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        need(False, f"needs ResNet-18 from the Hugging Face hub: {error}")


def test_digits_with_float32_and_with_bfloat16_state():
    full, half = digits.main(), digits.main("bfloat16")
    assert full >= 0.97 and abs(full - half) <= 0.005


def test_custom(tmp_path):
    assert figures("custom", tmp_path)[0] > 93


def test_tabular(tmp_path):
    searched, embedded = figures("tabular", tmp_path)
    assert searched > 0.3 and embedded > 0.3


def test_recommender(tmp_path):
    assert figures("recommender", tmp_path)[0] > 80


def test_the_index_lists_every_example():
    listed = re.findall(r"\]\((\w+\.py)\)", (ROOT / "examples" / "README.md").read_text())
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("examples/*.py"))


def test_forecast(tmp_path):
    error, naive, inside = figures("forecast", tmp_path)
    assert error < 0.7 * naive and 75 < inside < 85


def test_cartpole(tmp_path):
    assert figures("cartpole", tmp_path)[0] > 200  # a random policy lasts about 22 moves


def test_transformer(tmp_path):
    (tmp_path / "text").write_text("cwm fjörd-bank." * 100, "utf-8")
    printed = run_python(ROOT / "examples" / "transformer.py", "text", "--steps", 100, cwd=tmp_path)
    assert "cwm fjörd-bank." * 3 in printed


def test_metric_learning(tmp_path):
    before, after = figures("metric_learning", tmp_path, "--steps", 100)
    assert before < 70 and after > 93


def test_fashion_mnist(fashion, tmp_path):
    assert figures("fashion_mnist", tmp_path, "--samples", 1280)[0] > 70


def test_vae(fashion, tmp_path):
    error, baseline = figures("vae", tmp_path, "--samples", 1920)
    assert error < baseline * 0.7 and (tmp_path / "vae.png").stat().st_size > 1000


def test_finetune(fashion, published, tmp_path):
    head, tuned = figures("finetune", tmp_path, "--weights", published, "--samples", 512, "--epochs", 2)
    assert tuned > head > 40


def test_resnet18_gives_pytorchs_outputs_on_the_published_weights(published):
    import torch
    import torch.nn.functional as F
    from safetensors.torch import load_file

    weights, x = load_file(published), np.random.default_rng(0).random((2, 3, 64, 64), np.float32)

    def conv_norm(x, conv, norm, stride=1):
        x = F.conv2d(x, weight := weights[f"{conv}.weight"], None, stride, weight.shape[-1] // 2)
        return F.batch_norm(
            x, *(weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        )

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    y = F.max_pool2d(conv_norm((torch.tensor(x) - mean) / std, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{k}.{j}" for k in (1, 2, 3, 4) for j in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        bypass = conv_norm(y, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else y
        y = conv_norm(y, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = (conv_norm(y, f"{block}.conv2", f"{block}.bn2") + bypass).relu()
    expected = F.linear(y.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
    np.testing.assert_allclose(finetune.resnet18(published)(x), expected, rtol=1e-4)


def test_idx_files_are_read_plain_or_gzipped_and_missing_ones_explained(tmp_path):
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(
        bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 2, 0, 255])
    )
    with pytest.raises(SystemExit, match="dataset-fashion-mnist"):
        fashion_mnist.load(tmp_path, "t10k")
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 1, 7])))
    assert [array.tolist() for array in fashion_mnist.load(tmp_path, "t10k")] == [[[[[0, 1]]]], [7]]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if program(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_programs_in_a_page_run_one_after_another(page, tmp_path):
    (tmp_path / "page.py").write_text(program(page))
    shutil.copy(DATA / "dlib" / "repeats.dat", tmp_path / "network.dat")
    shutil.copy(DATA / "dlib" / "residual_sgd.sync", tmp_path / "network_sync")
    for shade, name in enumerate(["cat", "dog"]):
        (tmp_path / "pets" / name).mkdir(parents=True)
        (tmp_path / "pets" / name / "1.pgm").write_bytes(b"P5 1 1 255 " + bytes([200 * shade]))
    printed = run_python("page.py", cwd=tmp_path)
    if page.name == "README.md":
        assert float(printed.split()[-1]) > 0.95
