"""Fine-tune a published ResNet-18 on Fashion-MNIST: a new head, a frozen stem, and rates that grow with depth.

python examples/finetune.py [FOLDER] [--weights model.safetensors]
"""

import argparse

import numpy as np
from fashion_mnist import FOLDER, load

import nettk as nt
import solvers

STEM = ["conv1", "bn1"]


def block(name, filters, stride):
    """Named as in timm and torchvision, so that their weights load almost as they are."""
    layers = [
        nt.Conv(filters, 3, stride, 1, bias=False, name="conv1"),
        nt.BatchNorm(name="bn1"),
        nt.ReLU(),
        nt.Conv(filters, 3, 1, 1, bias=False, name="conv2"),
        nt.BatchNorm(name="bn2"),
    ]
    projection = [nt.Conv(filters, 1, stride, bias=False, name="0"), nt.BatchNorm(name="1")]
    shortcut = [nt.Sequential(projection, name="downsample")] if stride > 1 else None
    return [nt.Residual(layers, shortcut, name=name), nt.ReLU()]


def resnet18(weights=None, size=64):
    stages = [
        nt.Sequential([*block("0", 32 << k, min(k, 2)), *block("1", 32 << k, 1)], name=f"layer{k}")
        for k in (1, 2, 3, 4)
    ]
    stem = [
        nt.Conv(64, 7, 2, 3, bias=False, name="conv1"),
        nt.BatchNorm(name="bn1"),
        nt.ReLU(),
        nt.MaxPool(3, 2, 1),
    ]
    imagenet = nt.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    layers = [imagenet, *stem, *stages, nt.GlobalAvgPool(), nt.Dense(1000, name="fc")]
    net = nt.Net(layers, (3, size, size), nt.SoftmaxCrossEntropy())
    if weights is None:
        from huggingface_hub import hf_hub_download

        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    net.load_weights(weights)
    return net


def pictures(folder, part, count):
    """Grey 28x28 images as the colour 64x64 ones that the net takes."""
    x, y = (array[:count] for array in load(folder, part))
    x = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)])
    return x.repeat(3, 1).repeat(2, 2).repeat(2, 3), y


def train(net, lr, data, epochs):
    trainer = nt.Trainer(net, solvers.AdamW(lr), batch_size=32, schedule=nt.schedules.Cosine())
    trainer.fit(*data, epochs=epochs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=FOLDER)
    parser.add_argument("--weights", help="a local file, in place of the Hugging Face hub's")
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    data, test = (pictures(args.folder, part, args.samples) for part in ("train", "t10k"))

    net = resnet18(args.weights)
    net.replace("fc", nt.Dense(10))
    net.freeze([*STEM, "layer*"])
    train(net, 1e-2, data, args.epochs)
    print(f"the head alone: {net.evaluate(*test)['accuracy']:.1%}")

    net = resnet18(args.weights)
    net.replace("fc", nt.Dense(10, lr_mult=3))
    net.freeze(STEM)
    for k in (1, 2, 3, 4):
        net.configure(f"layer{k}", lr_mult=2.0 ** (k - 4))
    train(net, 3e-3, data, args.epochs)
    print(f"fine-tuned: {net.evaluate(*test)['accuracy']:.1%}")


if __name__ == "__main__":
    main()
