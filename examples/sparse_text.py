"""Tell text files apart by their words: hashed sparse features, lazy Adagrad and L1.

python examples/sparse_text.py [FILE FILE ...]

Each file is one class, in UTF-8. Its samples are its lines, or the passages between lines of "%" if it has those.
"""

import argparse
import re
import sys
import unicodedata
import zlib
from pathlib import Path

import numpy as np
from scipy import sparse

import nettk as nt
import solvers

FORTUNES = [Path("/usr/share/games/fortunes", name) for name in ("computers", "politics")]
WIDTH = 2**18


def read(path):
    """The set of words in each sample."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"{error}. Name two or more text files; or on Debian or Ubuntu, `apt install fortunes`.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 ({error}); save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes, as UTF-16 does; save it as UTF-8.")
    text = unicodedata.normalize("NFKC", text).casefold()  # so that a word has one spelling
    passages = re.split(r"(?m)^[^\S\n]*%[^\S\n]*$", text)
    samples = [set(re.findall(r"\w+", part)) for part in (passages if passages[1:] else text.split("\n"))]
    if len(samples := [words for words in samples if words]) < 5:
        sys.exit(f"{path} has {len(samples)} samples, and at least 5 are needed; put one on each line.")
    return samples


def column(word):
    return zlib.crc32(word.encode()) % WIDTH


def hashed(samples):
    """A row of unit length for each sample. Words that share a column just add up."""
    lengths = np.array([len(words) for words in samples])
    columns = [column(word) for words in samples for word in words]
    return sparse.csr_array(
        (np.repeat(lengths**-0.5, lengths), columns, [0, *lengths.cumsum()]), (len(samples), WIDTH)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=FORTUNES)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--l1", type=float, default=1e-4, help="more leaves fewer words with a weight")
    args = parser.parse_args()
    if len(args.files) < 2:
        parser.error("name two or more files, one for each class")
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack some of the words' letters
    classes = [read(path) for path in args.files]
    samples = [words for each in classes for words in each]
    x, y = hashed(samples), np.repeat(np.arange(len(classes)), [len(each) for each in classes])
    is_test = np.arange(len(y)) % 5 == 0

    layer = nt.Dense(len(classes), lazy=True, init="zeros", regularizers=[solvers.L1(args.l1)])
    net = nt.Net([layer], input_shape=WIDTH, loss=nt.SoftmaxCrossEntropy())
    trainer = nt.Trainer(net, solvers.Adagrad(lr=0.5, initial_accumulator=1e-4), batch_size=16)
    trainer.fit(x[~is_test], y[~is_test], epochs=args.epochs, progress=False)

    print(f"test accuracy: {net.evaluate(x[is_test], y[is_test])['accuracy']:.1%} of {is_test.sum()} samples")
    words = sorted(set().union(*samples))
    weights = net.state_dict()["dense1.weight"][:, [column(word) for word in words]]
    print(f"{weights.any(0).sum():,} of {len(words):,} words have a weight")
    for path, row in zip(args.files, weights, strict=True):
        print(f"{path.name!r}:", *(words[k] for k in np.argsort(-row)[:10] if row[k] > 0))


if __name__ == "__main__":
    main()
