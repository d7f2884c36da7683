"""A character-level transformer. It learns from your text, and then writes some of its own.

python examples/transformer.py [FILE] [--steps 2000]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import nettk as nt

CONTEXT, WIDTH = 64, 64


def read(path):
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"{error}. Name a text file; or on Debian or Ubuntu, `apt install fortunes`.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 ({error}); save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes, as UTF-16 does; save it as UTF-8.")
    if len(text) < 20 * CONTEXT:
        sys.exit(f"{path} has {len(text)} characters, and at least {20 * CONTEXT} are needed.")
    return text


def pairs(codes, stride):
    """Windows of the text, and for each of their characters the next one."""
    windows = sliding_window_view(codes, CONTEXT + 1)[::stride]
    return windows[:, :-1], windows[:, 1:]


def block():
    return [
        nt.Residual([nt.LayerNorm(), nt.Attention(heads=4, causal=True)]),
        nt.Residual([nt.LayerNorm(), nt.Dense(4 * WIDTH), nt.GELU(), nt.Dense(WIDTH)]),
    ]


def continued(net, codes, count, temperature=0.7):
    codes, rng = list(codes), np.random.default_rng(0)
    for _ in range(count):
        scores = net([codes[-CONTEXT:]])[0, -1].astype(float)
        codes.append(rng.choice(len(scores), p=nt.ops.softmax(scores / temperature)))
    return codes[-count:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default="/usr/share/games/fortunes/computers")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack some of the text's letters
    alphabet, codes = np.unique(list(read(args.file)), return_inverse=True)
    train, test = np.split(codes, [len(codes) * 9 // 10])

    layers = [nt.Embedding(len(alphabet), WIDTH), nt.Positions(CONTEXT), *block(), *block(), nt.LayerNorm()]
    net = nt.Net([*layers, nt.Dense(len(alphabet))], input_shape=CONTEXT, loss=nt.SoftmaxCrossEntropy())
    nt.Trainer(net, batch_size=16).fit(*pairs(train, stride=3), steps=args.steps)

    shares = np.bincount(codes) / len(codes)
    bits = net.evaluate(*pairs(test, stride=CONTEXT))["loss"] / np.log(2)
    print(f"held-out bits a character: {bits:.2f}, against {-shares @ np.log2(shares):.2f} by frequency\n")
    print("".join(alphabet[continued(net, test[:CONTEXT], 400)]))


if __name__ == "__main__":
    main()
