"""Updates on a tab are booked late. Whatever happens meanwhile, the run must be the one that books each at once."""

import copy
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import snapshot
from support.runs import dense_net

import nettk as nt
from nettk import interrupts
from nettk.run import engine, records
from nettk.run.outcome import Tab
from nettk.run.state import Run
from nettk.runtime.step import PlannedStep
from solvers import SGD, Adam

SIZE, STEPS = 4, 140
X = np.float32(np.random.default_rng(0).normal(size=(SIZE * STEPS, 1, 6)))
Y = np.arange(len(X)) % 3
BATCHES = list(zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True))


@pytest.fixture(autouse=True)
def late(monkeypatch):
    """The numbers of updates that were booked late. No clock and no other test's handler may prevent that."""
    counts, close = [], Tab.close

    def counted(tab):
        counts.extend([len(outcome.totals)] if (outcome := close(tab)) else [])
        return outcome

    monkeypatch.setattr(Tab, "close", counted)
    monkeypatch.setattr(engine, "ATTENTION", 1e9)
    monkeypatch.setattr(interrupts, "_SIGNALS", [signal.SIGINT])
    return counts


def without_tabs(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.Engine, "open_tab", lambda *_: None)
        return function(*args)


def whole(trainer):
    """All that a file would hold."""
    with trainer._run_state.operation():
        return tuple(records.described(trainer._engine).copied())


def two_heads():
    layers = [nt.Flatten(), nt.Dense(3, name="early"), nt.Tanh(), nt.Dense(3, name="late")]
    return nt.Net(layers, (1, 6), {"early": nt.SoftmaxCrossEntropy(), "late": nt.SoftmaxCrossEntropy()})


def plain(**options):
    return nt.Trainer(dense_net(), Adam(0.01), batch_size=SIZE, **options)


TRAINERS = {
    "cosine": lambda: plain(schedule=nt.schedules.Cosine(101, warmup=5), average=0.9),
    "plateau": lambda: plain(schedule=nt.schedules.Plateau(20, 0.9, 1e-9), on_nonfinite="rollback"),
    "chosen": lambda: nt.Trainer(dense_net(), batch_size=SIZE),
    "heads": lambda: nt.Trainer(two_heads(), SGD(0.05), batch_size=SIZE),
}


def labels(trainer, y):
    return dict.fromkeys(trainer.net.loss_weights, y) if trainer.net.loss_weights else y


DEEDS = [
    lambda t: (t.loss, t.lr_factor, t.finished),
    lambda t: str(t.report()),
    lambda t: (t.net.compute_gradients(X[:9], labels(t, Y[:9])), str(t.report())),
    lambda t: setattr(t, "lr_scale", 0.9 * t.lr_scale),
    lambda t: t.net.load_state_dict({name: 0.9 * x for name, x in t.net.state_dict().items()}),
    lambda t: t.net.loss_weights and t.net.loss_weights.update(early=t.steps / 100),
    lambda t: whole(copy.copy(t)),
    lambda t: t.step(X[:3], labels(t, Y[:3])),
    lambda t: setattr(t, "batch_size", SIZE),
]


def eventful(kind, way):
    trainer, rng, seen = TRAINERS[kind](), random.Random(kind + way), []
    batches = [(x, labels(trainer, y)) for x, y in BATCHES]

    def meddle(trainer):
        seen.append((trainer.steps, trainer.finished))
        if rng.random() < 0.15:
            seen.append(rng.choice(DEEDS)(trainer))

    def loader():
        for batch in batches:
            yield batch
            meddle(trainer)

    if way == "step":
        seen += [trainer.step(*batch) for batch in loader()]
    elif way == "loader":
        trainer.fit(loader(), epochs=1, progress=False, callbacks=nt.Callback(meddle, every=7))
    else:
        hook = nt.Callback(meddle, every=int(way))
        trainer.fit(X, labels(trainer, Y), epochs=2, progress=False, callbacks=hook)
    return seen, whole(trainer)


@pytest.mark.filterwarnings("ignore:the schedule is")
@pytest.mark.parametrize("way", ["step", "loader", "1", "2"])
@pytest.mark.parametrize("kind", TRAINERS)
def test_nothing_that_a_script_does_or_reads_shows_a_tab(kind, way, late):
    expected = without_tabs(eventful, kind, way)
    assert not late
    np.testing.assert_equal(eventful(kind, way), expected)
    assert sum(late) > 25


def stepped(trainer, end):
    while trainer.steps < end:
        trainer.step(*BATCHES[trainer.steps])
    return trainer


def at_each_line(action):
    """Trainers that had action(trainer) done to them at one line after another of an update on a tab."""
    for place in range(1000):
        trainer, lines = stepped(plain(), 11), []

        def trace(frame, event, _, trainer=trainer, lines=lines, place=place):
            if not frame.f_code.co_filename.endswith(("engine.py", "outcome.py")):
                return None
            lines.append(event)
            if len(lines) == place + 1:
                sys.settrace(None)
                action(trainer)
            return trace

        try:
            sys.settrace(trace)
            trainer.step(*BATCHES[11])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        if len(lines) <= place:
            return
        yield trainer


def test_ctrl_c_at_any_line_leaves_the_step_taken_and_counted_or_neither():
    def interrupt(_):
        raise KeyboardInterrupt

    expected, counts = without_tabs(lambda: whole(stepped(plain(), 20))), set()
    for trainer in at_each_line(interrupt):
        counts.add(trainer.steps)
        np.testing.assert_equal(whole(stepped(trainer, 20)), expected)
    assert counts == {11, 12}


def test_a_new_handler_that_saves_at_any_line_loses_nothing():
    expected, twins = without_tabs(lambda: snapshot(stepped(plain(), 20))), {}

    def save(trainer):
        twin = copy.copy(trainer)
        twins[twin.steps, *snapshot(twin).values()] = twin

    for trainer in at_each_line(save):
        assert trainer.steps == 12 and snapshot(stepped(trainer, 20)) == expected
    assert [snapshot(stepped(twin, 20)) for twin in twins.values()] == [expected] * 2


def test_a_programs_own_handlers_find_each_step_booked(late):
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        stepped(plain(), 30).history  # noqa: B018
    finally:
        signal.signal(signal.SIGINT, before)
    assert not late


def test_a_handler_that_a_callback_installs_waits_for_later_steps():
    inside, met = [], []

    def callback(trainer):
        if trainer.steps == 35:
            signal.signal(signal.SIGINT, lambda *_: met.append((len(inside), trainer.steps)))
        if trainer.steps == 37:
            inside.append(1), signal.raise_signal(signal.SIGINT), inside.pop()

    before = signal.getsignal(signal.SIGINT)
    try:
        plain().fit(X, Y, epochs=1, progress=False, callbacks=nt.Callback(callback, every=1))
    finally:
        signal.signal(signal.SIGINT, before)
    assert met == [(0, 37)]


def test_copies_from_another_thread_are_states_that_the_run_had():
    expected, twins = without_tabs(lambda: snapshot(stepped(plain(), STEPS))), {}

    def train():
        while trainer.steps < STEPS:
            stepped(trainer, trainer.steps + 1)
            time.sleep(1e-4)

    while len(twins) < 10:
        trainer = stepped(plain(), 3)
        (thread := threading.Thread(target=train)).start()
        while thread.is_alive():
            twin = pickle.loads(pickle.dumps(trainer))
            twins[twin.steps] = twin
        assert snapshot(trainer) == expected
    for twin in list(twins.values())[:10]:
        assert snapshot(stepped(twin, STEPS)) == expected


def test_a_checkpoint_is_written_at_its_period_and_at_the_schedules_end(late, tmp_path):
    path = tmp_path / "run.h5"
    trainer = plain(schedule=nt.schedules.Cosine(30), checkpoint=path, checkpoint_every=13)
    for steps, saved in [(14, 13), (29, 26), (31, 30)]:
        stepped(trainer, steps)
        assert nt.Trainer.load(path, checkpoint=None).steps == saved
    assert sum(late) > 15


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("way", ["step", "list", "callback"])
def test_bad_batches_on_a_tab_are_skipped_like_any_other(way, late):
    def run():
        trainer, x = plain(on_nonfinite="skip"), X.copy()
        x[[44, 52, 53, 56, 400]] = np.nan
        batches = list(zip(np.split(x, STEPS), np.split(Y, STEPS), strict=True))
        if way == "step":
            return [trainer.step(*batch) for batch in batches], whole(trainer)
        data, hooks = ((batches,), []) if way == "list" else ((x, Y), nt.Callback(id, every=1))
        trainer.fit(*data, epochs=1, shuffle=False, progress=False, callbacks=hooks)
        assert trainer.skipped == 4
        return whole(trainer)

    np.testing.assert_equal(run(), without_tabs(run))
    assert sum(late) > 50


def test_another_thread_may_read_the_run_while_a_callback_waits_for_it(late, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", 1000)

    def read(trainer):
        return trainer.steps, trainer.history["loss"], trainer.loss, trainer.report()["dense2"]["grad_norm"]

    def run():
        seen = []
        with ThreadPoolExecutor(1) as pool:
            hook = nt.Callback(lambda trainer: seen.append(pool.submit(read, trainer).result(60)), every=1)
            plain().fit(X, Y, steps=60, progress=False, callbacks=hook)
        return seen

    assert run() == without_tabs(run) and late


def test_a_thread_that_is_still_booking_a_tab_is_waited_for(late, monkeypatch):
    def run():
        trainer = plain()
        trainer.fit(X, Y, epochs=1, progress=False, callbacks=nt.Callback(id, every=1))
        return whole(trainer)

    expected, close, settle, closed = without_tabs(run), Tab.close, Run.settle, threading.Event()

    def close_and_dawdle(tab):
        outcome = close(tab)
        if threading.current_thread() is not threading.main_thread():
            closed.set(), time.sleep(0.1)
        return outcome

    def settle_second(run):
        if run.tab and run.tab.owed and run.steps > 100 and not closed.is_set():
            threading.Thread(target=settle, args=[run]).start()
            closed.wait()
        settle(run)

    monkeypatch.setattr(Tab, "close", close_and_dawdle)
    monkeypatch.setattr(Run, "settle", settle_second)
    np.testing.assert_equal(run(), expected)
    assert closed.is_set()


def test_ctrl_c_waits_while_a_new_size_is_planned(late, monkeypatch):
    handlers, trace = [], PlannedStep.trace_gradients
    monkeypatch.setattr(
        PlannedStep,
        "trace_gradients",
        lambda *args: handlers.append(signal.getsignal(signal.SIGINT)) or trace(*args),
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        plain().fit([*BATCHES[:100], (X[:7], Y[:7]), *BATCHES[100:]], epochs=1, progress=False)
    finally:
        signal.signal(signal.SIGINT, before)
    assert late and len(handlers) == 2 and signal.default_int_handler not in handlers
