"""Jobs of real ranks. Each runs this file as a script, which calls one of the `job_` functions."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from support import ROOT, graphs, need, snapshot

import nettk as nt
import solvers

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)


def launch(ranks, folder, *args):
    need(MPIEXEC, "there is no mpiexec; pip install mpi4py mpich")
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, args)]
    env = os.environ | {"PYTHONPATH": path, "MPIEXEC_TIMEOUT": os.environ.get("MPIEXEC_TIMEOUT", "200")}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert "TIMED OUT" not in result.stdout + result.stderr, "the job hung"
    return result


def results(ranks, folder, job):
    """What each rank returned, and what the job wrote to stderr."""
    result = launch(ranks, folder, __file__, job.__name__)
    assert result.returncode == 0, result.stderr
    return pickle.loads((folder / "results.pickle").read_bytes()), result.stderr


def data(count=25):
    """In batches of 12, the last has one sample."""
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=(count, 6))), rng.integers(3, size=count)


def trainer_of(comm, *middle, device="numpy", width=5, **options):
    layers = [nt.Dense(width), *middle, nt.Tanh(), nt.Dropout(0.3), nt.Dense(3)]
    net = nt.Net(layers, 6, nt.SoftmaxCrossEntropy([1, 2, 3]), device=device)
    return nt.Trainer(net, solvers.Adam(0.02, eps=1e-3), comm=comm, **{"batch_size": 12} | options)


def summary(trainer, *more):
    return (
        snapshot(trainer),
        trainer.net.state_dict(),
        [trainer.steps, trainer.skipped, *trainer.history["loss"], *more],
    )


def assert_close(found, expected):
    for name, array in expected[1].items():
        np.testing.assert_allclose(found[1][name], array, rtol=0, atol=1e-4, err_msg=name)
    np.testing.assert_allclose(found[2], expected[2], rtol=0, atol=1e-4)


def job_training(comm):
    (x, y), quiet, found = data(), {"epochs": 3, "progress": False}, {}

    def fit(name, trainer, *arguments, **options):
        trainer.fit(*(arguments or (x, y)), **quiet, **options)
        found[name] = summary(trainer)

    fit(
        "cpu",
        trainer_of(
            comm,
            nt.Reshape((1, 5)),
            nt.Conv(2, 3),
            nt.Conv(3, 2),
            nt.Flatten(),
            device="cpu",
            clip_norm=0.1,
            schedule=nt.schedules.Cosine(),
        ),
    )
    fit(
        "accumulate",
        trainer_of(comm, accumulate=2, batch_size=4, loss_scale=8),
        sample_weight=np.arange(25) % 3,
    )
    fit("plateau", trainer_of(comm, batch_size=2, schedule=nt.schedules.Plateau(3, 0.5)))
    fit("augment", trainer_of(comm), augment=lambda x, y, rng: x + rng.normal(size=x.shape))
    fit("iterable", trainer_of(comm), [(x[:7], y[:7]), (x[7:8], y[7:8])])
    fit("sparse", trainer_of(comm), sparse.csr_array(x * (x > 0)), y)
    spoilt = np.where(np.arange(25)[:, None] == 10, np.nan, x)  # which only the last rank meets
    with warnings.catch_warnings(action="ignore"):
        fit("skip", trainer_of(comm, on_nonfinite="skip"), spoilt, y)
    with pytest.raises(nt.NonFiniteError, match="input is not finite in row 10"):
        trainer_of(comm, accumulate=2).fit(spoilt, y, shuffle=False, **quiet)
    trainer = trainer_of(comm, accumulate=2)
    found["step"] = summary(trainer, *[trainer.step(x[:size], y[:size]) for size in (5, 1, 1, 8)])

    trainer = trainer_of(comm, nt.BatchNorm())
    trainer.step(x[:7], y[:7])
    mean = trainer.net["batchnorm1"].running_mean.copy()
    fit("batch norm", trainer)
    return found, mean, nt.get_threads()


@pytest.mark.parametrize("ranks", [2, 3])
def test_all_ranks_end_the_same_and_as_one_process_does(tmp_path, ranks):
    (first, mean, threads), *others = results(ranks, tmp_path, job_training)[0]
    alone, mean_alone, cores = job_training(None)
    for name in first:
        for other, *_ in others:
            assert (other[name][0], other[name][2]) == (first[name][0], first[name][2]), name
        if name != "batch norm":
            assert_close(first[name], alone[name])
    np.testing.assert_allclose(mean, mean_alone, atol=1e-6)
    assert threads == max(1, cores // ranks) or cores == 16  # the most that one process takes


def job_own_batches(comm):
    """Only rank 0's samples recur."""
    rng, trainer = np.random.default_rng(comm.rank), nt.Trainer(trainer_of(None).net, comm=comm)
    for _ in range(80):
        x, y = data(12)
        trainer.step(x + comm.rank * rng.normal(size=x.shape), y)
    return repr(trainer.solvers), snapshot(trainer)


def test_ranks_choose_alike_even_if_their_batches_differ(tmp_path):
    first, second = results(2, tmp_path, job_own_batches)[0]
    assert first == second and "weight_decay" in first[0]


def job_lone_edit(comm):
    def edit(trainer):
        trainer.lr_scale = 1 + comm.rank

    with pytest.warns(UserWarning, match="different weights") if comm.rank == 0 else nullcontext():
        (trainer := trainer_of(comm)).fit(*data(), epochs=2, callbacks=[edit], progress=False)
    return trainer.steps


def test_ranks_that_part_in_a_fit_are_pointed_out(tmp_path):
    assert results(2, tmp_path, job_lone_edit)[0] == [6, 6]


def job_graphs(comm):
    return [graphs.trained(make("numpy"), count, comm=comm) for make in graphs.CASES for count in (1, 3)]


def test_graphs_on_two_ranks_follow_pytorch(tmp_path):
    expected = [graphs.by_pytorch(make("numpy")) for make in graphs.CASES for _ in range(2)]
    for rank in results(2, tmp_path, job_graphs)[0]:
        for found, wanted in zip(rank, expected, strict=True):
            graphs.assert_weights(found, wanted)


def job_cards(comm):
    trainer = trainer_of(comm, device="cuda" if comm else "numpy")
    trainer.fit(*data(24), epochs=1, progress=False)
    return summary(trainer), trainer.net.device


def test_each_rank_takes_a_gpu_of_its_own(tmp_path, cupy):
    (first, card), (second, other_card) = results(2, tmp_path, job_cards)[0]
    assert (card, other_card) == ("cuda", "cuda:1" if cupy.cuda.runtime.getDeviceCount() > 1 else "cuda")
    assert first[0] == second[0]
    assert_close(first, job_cards(None)[0])


def job_refusals(comm):
    (x, y), rank = data(), comm.rank
    with pytest.raises(ValueError, match="'dense1': outputs is 5 on rank 0 but 6 on rank 1"):
        trainer_of(comm, width=5 + rank)
    with pytest.raises(ValueError, match="the weights' checksum"):
        trainer_of(comm, nt.Dense(5, init=np.full((5, 5), rank)))
    trainer = trainer_of(comm, accumulate=2)
    with pytest.raises(ValueError, match="the size of the data is 25 on rank 0 but 24 on rank 1"):
        trainer.fit(x[: 25 - rank], y[: 25 - rank], epochs=1)
    with pytest.raises(ValueError, match="the data is 12 samples with checksum"):
        trainer.fit(x[rank:24:2], y[rank:24:2], epochs=1)
    with pytest.raises(ValueError, match="the size of the batch is 4 on rank 0 but 5 on rank 1"):
        trainer.step(x[: 4 + rank], y[: 4 + rank])
    with pytest.raises(ValueError, match="hogwild does not combine with comm"):
        trainer.fit(x, y, epochs=1, hogwild=2)
    with pytest.raises(ValueError, match="LBFGS does not combine with comm"):
        nt.Trainer(trainer.net, solvers.LBFGS(), comm=comm)
    with pytest.raises(ValueError, match="lazy, which does not combine with comm"):
        nt.Trainer(nt.Net([nt.Dense(1, lazy=True)], 6, nt.Huber()), solvers.SGD(), comm=comm)
    with pytest.warns(UserWarning, match="each rank sees only its own") if rank == 0 else nullcontext():
        nt.Trainer(nt.Net([nt.Dense(2)], 6, nt.BarlowTwins()), solvers.SGD(), comm=comm)
    with pytest.raises(FileNotFoundError):
        trainer.save("nowhere/run.h5")
    trainer.step(x, y)
    with pytest.raises(ValueError, match="in the middle of an accumulated update"):
        trainer.save("run.h5")
    return trainer.steps


def test_ranks_that_differ_all_stop_with_the_reason(tmp_path):
    assert results(2, tmp_path, job_refusals)[0] == [0, 0]
    with pytest.raises(TypeError, match="comm must be an mpi4py communicator"):
        trainer_of("world")


def job_files(comm):
    (x, y), last = data(), comm.rank == comm.size - 1
    if last:
        nt.Net.save = None
        nt.storage.write = nt.storage.Checkpoint.write = None  # any attempt would raise

    def when(step, action):
        return nt.Callback(lambda trainer: last and trainer.steps == step and action(), every=1)

    trainer = trainer_of(comm, checkpoint="run.h5")  # which one process began
    trainer.fit(x, y, epochs=4, callbacks=[when(7, trainer.stop), nt.KeepBest("best.h5", "loss")])
    stopped = trainer.steps
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(
            x, y, epochs=4, progress=False, callbacks=when(8, lambda: signal.raise_signal(signal.SIGINT))
        )
    trainer = nt.Trainer.load("run.h5", "numpy", comm=comm, checkpoint=None)
    interrupted = trainer.steps
    trainer.fit(x, y, epochs=4, progress=False)
    if comm.rank == 0:
        trainer.save("alone.h5")
    half = nt.Trainer.load("half.h5", "numpy", comm=comm)
    half.step(x[5:], y[5:])
    half.save("whole.h5")
    return stopped, interrupted, summary(trainer), summary(nt.Trainer.load("whole.h5", "numpy"))


def test_rank_0_alone_prints_and_writes_and_any_rank_may_stop_the_run(tmp_path):
    (x, y), half = data(), trainer_of(None, accumulate=2)
    alone = trainer_of(None, checkpoint=tmp_path / "run.h5")
    alone.fit(x, y, steps=2, progress=False)
    half.step(x[:5], y[:5])
    half.save(tmp_path / "half.h5")
    half.step(x[5:], y[5:])
    found, printed = results(2, tmp_path, job_files)
    (alone := trainer_of(None)).fit(x, y, epochs=4, progress=False)
    for stopped, interrupted, end, whole in found:
        assert (stopped, interrupted) == (7, 8)
        assert_close(end, summary(alone))
        assert_close(whole, summary(half))
    assert printed.count("carrying on from") == printed.count("step 7/12") == 1
    assert nt.load(tmp_path / "best.h5").input_shape == nt.load(tmp_path / "alone.h5").input_shape


ACCIDENTS = {
    "raises": (lambda trainer: 1 / 0, "ZeroDivisionError"),
    "exits": (lambda trainer: sys.exit(0), "rank 1 has exited"),
    "saves alone": (lambda trainer: trainer.save("own.h5"), "rank 1 is saving or stopping on its own"),
    "is killed": (lambda trainer: os.kill(os.getpid(), signal.SIGKILL), ""),
}


def job_accident(comm):
    accident = ACCIDENTS[sys.argv[2]][0]
    hook = nt.Callback(lambda trainer: comm.rank == 1 and trainer.steps == 5 and accident(trainer), every=1)
    trainer_of(comm, checkpoint="run.h5", checkpoint_every=2).fit(*data(), epochs=4, callbacks=hook)


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_one_ranks_accident_ends_the_job_and_the_checkpoint_resumes(tmp_path, accident):
    result = launch(2, tmp_path, __file__, "job_accident", accident)
    assert result.returncode and ACCIDENTS[accident][1] in result.stderr
    resumed, unbroken = trainer_of(None, checkpoint=tmp_path / "run.h5"), trainer_of(None)
    assert resumed.steps == 4
    for trainer in (resumed, unbroken):
        trainer.fit(*data(), epochs=4, progress=False)
    assert_close(summary(resumed), summary(unbroken))


def test_the_example(tmp_path):
    result = launch(2, tmp_path, ROOT / "examples" / "replicas.py", "--epochs", 5)
    assert result.returncode == 0, result.stderr
    assert float(re.fullmatch(r"ranks: 2, test accuracy: ([\d.]+)%\n", result.stdout)[1]) > 80


if __name__ == "__main__":
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD.gather(globals()[sys.argv[1]](MPI.COMM_WORLD))
    if everyone:
        Path("results.pickle").write_bytes(pickle.dumps(everyone))
