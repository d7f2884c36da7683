"""The layers that dlib's users need, each beside its equal in PyTorch, as in `layer_cases`."""

import torch
import torch.nn.functional as F

import nettk as nt


def resized(x):
    x = F.interpolate(x, scale_factor=(2, 3), mode="bilinear")
    x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
    return F.interpolate(x, (3, 4), mode="bilinear", align_corners=True)


def rectified(x):
    return F.mish(x) + x.clamp(0, 1.5) + torch.where(x.abs() < 2, (x + 2) ** 2 / 8, x.relu())


IMAGE_CASES = {
    "bilinear": (
        lambda: [
            nt.Upsample((2, 3), "bilinear"),
            nt.Upsample(2, "bilinear", align_corners=True),
            nt.Resize((3, 4)),
        ],
        (2, 3, 3, 2),
        resized,
    ),
    "sample_norms": (
        lambda: [nt.GroupNorm(2), nt.L2Normalize(1e-30)],
        (3, 6, 4, 5),
        lambda x, *p: F.normalize(F.group_norm(x, 2, *p).flatten(1)).reshape(x.shape),
    ),
    "rectifiers": (
        lambda: [nt.Residual([nt.Mish()], [nt.Residual([nt.ClippedReLU(1.5)], [nt.SmeLU(2.0)])])],
        (3, 37),
        rectified,
    ),
    "padded_sum": (
        lambda: [nt.Residual([nt.Conv(4, 3, 2)], [nt.AvgPool(2)], pad=True)],
        (2, 2, 6, 7),
        lambda x, *p: F.pad(F.conv2d(x, *p, 2), (0, 0, 0, 1)) + F.pad(F.avg_pool2d(x, 2), (0, 0, 0, 0, 0, 2)),
    ),
    "resized_branches": (
        lambda: [nt.Concat([[nt.Tanh()], [nt.Conv(3, 2, 2)]], resize=True)],
        (2, 2, 5, 7),
        lambda x, *p: torch.cat(
            [x.tanh(), F.interpolate(F.conv2d(x, *p, 2), (5, 7), mode="bilinear", align_corners=True)], 1
        ),
    ),
    "nothing_left_to_chance": (lambda: [nt.RandomFlip(0), nt.RandomCrop(4)], (2, 2, 4), lambda x: x * 1),
}
