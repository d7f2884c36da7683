"""The nets of dlib's example programs, from built-in parts. docs/coming-from.md says which is which.

Each function gives dlib's own sizes unless told otherwise. Pictures are channels first, from 0 to 255.
"""

import numpy as np

import nettk as nt
import solvers

RGB_MEANS = [122.782, 117.001, 104.298]  # of dlib's input_rgb_image


def net_of(layers, input_shape, loss=None, **options):
    net = nt.Net(layers, input_shape, loss, **options)
    nt.initialize_like_dlib(net)
    return net


def con(filters, size, stride=1, kind=nt.Conv):
    """dlib pads only where the stride is 1."""
    return kind(filters, size, stride, padding=size // 2 if stride == 1 else 0)


def bn():
    return nt.BatchNorm(eps=1e-4, window=100)


def unit(filters, size):
    return [con(filters, size), nt.ReLU()]


def digit_net(features, hidden, **options):
    head = [layer for units in hidden for layer in (nt.Dense(units), nt.ReLU())]
    layers = [nt.Normalize(0, 256), *features, nt.Flatten(), *head, nt.Dense(10)]
    return net_of(layers, (1, 28, 28), nt.SoftmaxCrossEntropy(), **options)


def lenet(**options):
    return digit_net([*unit(6, 5), nt.MaxPool(2), *unit(16, 5), nt.MaxPool(2)], [120, 84], **options)


def inception(**options):
    first = [
        unit(10, 1),
        unit(16, 1) + unit(10, 3),
        unit(16, 1) + unit(10, 5),
        [nt.MaxPool(3, 1, 1), *unit(10, 1)],
    ]
    second = [unit(4, 1), unit(4, 3), [nt.MaxPool(3, 1, 1), *unit(4, 1)]]
    return digit_net([nt.Concat(first), nt.MaxPool(2), nt.Concat(second), nt.MaxPool(2)], [32], **options)


# Residual nets


def pair(width, stride, kind=nt.Conv):
    return [con(width, 3, stride, kind), bn(), nt.ReLU(), con(width, 3, 1, kind), bn()]


def bottleneck(width, stride):
    return [con(width, 1), bn(), nt.ReLU(), con(width, 3, stride), bn(), nt.ReLU(), con(4 * width, 1), bn()]


def level(width, count, halves=True, block=pair):
    """So many residual blocks, of which the first may halve the picture."""
    layers = [nt.Residual(block(width, 2), [nt.AvgPool(2)], pad=True), nt.ReLU()] if halves else []
    for _ in range(count - halves):
        layers += [nt.Residual(block(width, 1), pad=True), nt.ReLU()]
    return layers


def stem(width):
    return [con(width, 7, 2), bn(), nt.ReLU()]


def backbone(width, counts, block=pair):
    layers = [nt.Normalize(RGB_MEANS, 256), *stem(width), nt.MaxPool(3, 2)]
    for depth, count in enumerate(counts):
        layers += level(width * 2 ** min(depth, 3), count, depth > 0, block)
    return [*layers, nt.GlobalAvgPool()]


def residual_digits(counts=(10, 4), **options):
    features = [*level(8, 1, halves=False), *level(8, counts[0]), *level(8, counts[1]), nt.GlobalAvgPool()]
    return digit_net(features, [], **options)


def resnet34(size=227, width=64, counts=(3, 4, 6, 3), classes=1000, block=pair, **options):
    layers = [*backbone(width, counts, block), nt.Dense(classes)]
    return net_of(layers, (3, size, size), nt.SoftmaxCrossEntropy(), **options)


def resnet50(**options):
    return resnet34(block=bottleneck, **options)


def metric(**options):
    return net_of([nt.Dense(2)], 8, nt.MetricLoss(), **options)


def faces(size=150, width=32, counts=(3, 4, 3, 3, 1), **options):
    layers = [*backbone(width, counts), nt.Dense(128, bias=False)]
    return net_of(layers, (3, size, size), nt.MetricLoss(), **options)


def segmentation(size=227, width=64, depth=4, count=3, classes=21, **options):
    """A U-Net. Each turn wraps the levels below it, and joins their result to what they were given."""
    inner = []
    for k in reversed(range(depth)):
        wide = width * 2**k
        down = level(wide, count) if k else [nt.MaxPool(3, 2), *level(wide, count, halves=False)]
        up = nt.Residual(pair(wide, 2, nt.ConvTranspose), [nt.ConvTranspose(wide, 2, 2)], pad=True)
        inner = [nt.Concat([[], [*down, *inner, up, nt.ReLU(), *level(wide, count - 1, False)]], resize=True)]
    head = [nt.ConvTranspose(width, 7, 2), bn(), nt.ReLU(), nt.ConvTranspose(classes, 1)]
    loss = nt.SoftmaxCrossEntropy(ignore_label=65535)
    return net_of([nt.Normalize(0, 256), *stem(width), *inner, *head], (3, size, size), loss, **options)


# DCGAN, on pictures from 0 to 1


def generator(width=64, **options):
    layers = [
        *(nt.ConvTranspose(4 * width, 4), bn(), nt.ReLU()),
        *(nt.ConvTranspose(2 * width, 3, 2, 1), bn(), nt.ReLU()),
        *(nt.ConvTranspose(width, 4, 2, 1), bn(), nt.ReLU()),
        *(nt.ConvTranspose(1, 4, 2, 1), nt.Sigmoid()),
    ]
    return net_of(layers, (100, 1, 1), **options)


def discriminator(width=64, **options):
    layers = [
        *(nt.Conv(width, 4, 2, 1), nt.LeakyReLU(0.2)),
        *(nt.Conv(2 * width, 4, 2, 1), bn(), nt.LeakyReLU(0.2)),
        *(nt.Conv(4 * width, 4, 2, 1), bn(), nt.LeakyReLU(0.2)),
        *(nt.Conv(1, 3), nt.Flatten()),
    ]
    return net_of(layers, (1, 28, 28), nt.BinaryCrossEntropy(), **options)


def gan_trainer(net, lr=2e-4):
    return nt.Trainer(net, solvers.presets.dlib_adam(lr, weight_decay=0, betas=(0.5, 0.999)))


def gan_step(maker, judge, real, rng):
    """One round for the two trainers. The generator follows the gradient of being judged real."""
    noise = rng.normal(size=(len(real), *maker.net.input_shape))
    fake = maker.net(noise, training=True)
    judge.step(real, np.ones(len(real)))
    judge.step(fake, np.zeros(len(real)))
    belief = nt.ops.sigmoid(judge.net(fake, training=True))
    maker.step(noise, output_grad=judge.net.backward(fake, (belief - 1) / len(real)))


# The transformer. dlib's flattens the whole text for each projection, and attends among a head's features.
# For the usual kind, see transformer.py.


def transformer(length=80, width=64, heads=4, blocks=3, vocabulary=257, **options):
    head = width // heads

    def rms_norm():
        """Over the whole text, with one gain."""
        gain = nt.Conv(1, 1, bias=False, init="ones", wd_mult=0, name="gain")
        return [
            nt.Sequential(
                [nt.L2Normalize(length * width * 1e-5), nt.Normalize(0, (length * width) ** -0.5), gain]
            )
        ]

    def part(k, shape):
        return [nt.From("qkv"), nt.Take(slice(k * width, (k + 1) * width)), nt.Reshape((heads, *shape))]

    def block():
        mask = np.broadcast_to(np.triu(np.full((head, head), 1e30), 1), (heads, head, head))
        scores = [nt.Multiply([part(0, (head, 1)), part(1, (1, head))]), nt.Normalize(mask, head**0.5)]
        shares = [*scores, nt.Reshape((width, head)), nt.Softmax(), nt.Reshape((heads, head, head))]
        summed = [nt.Multiply([shares, part(2, (1, head))]), nt.AvgPool((1, head)), nt.Normalize(0, 1 / head)]
        attention = [nt.Dense(3 * width, bias=False, name="qkv"), *summed]
        for body in attention, [nt.Dense(4 * width), nt.GELU(), nt.Dense(width)]:
            yield nt.Residual(
                [*rms_norm(), nt.Flatten(), *body, nt.Reshape((1, 1, width)), nt.Dropout(0.1)], pad=True
            )

    angles = np.arange(length)[:, None] / 10000 ** (np.arange(width) / width)
    waves = np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles))
    layers = [nt.Embedding(vocabulary, width), nt.Reshape((1, length, width)), nt.Normalize(-waves[None], 1)]
    layers += [layer for _ in range(blocks) for layer in block()]
    return nt.Net(
        [*layers, *rms_norm(), nt.Flatten(), nt.Dense(vocabulary)],
        length,
        nt.SoftmaxCrossEntropy(),
        **options,
    )
