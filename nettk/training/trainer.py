"""A trainer as its users see it: a front over a run, its engine and its checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

from solvers import Solver
from solvers.checks import checked, nearest
from solvers.compiler import backend_for
from solvers.options import UnknownOptionError
from solvers.registry import classes_to_pickle, overrides, preferring

from .. import storage
from ..checkpoint import outline
from ..checkpoint.stages import Stages
from ..data.batch import Source
from ..model.forms import Forms
from ..model.selectors import Selector
from ..net.model_file import as_file_errors
from ..net.net import Net, model_of, restored
from ..parallel.replicas import joined
from ..run import records
from ..run.assignment import Solvers
from ..run.engine import Engine
from ..run.methods import method_for
from ..run.options import OPTIONS, ClipNorm, OnNonFinite, Options
from ..run.processes import SingleProcess
from ..run.scheduler import AnySchedule
from ..run.state import Run
from ..storage import AnyPath, Record
from ..tuning import multipliers, plots, range_test
from ..tuning.multipliers import Tuning
from ..tuning.range_test import RangeTest, TrialSteps
from ..tuning.report import Report, report
from ..tuning.trials import Trials
from . import averaging
from .attributes import Copies, Option, ReadOnly
from .callbacks import Callbacks
from .fit import Fit
from .habits import with_advice
from .request import Feeds, Request
from .scoring import Metric
from .stepping import take_step, with_own_gradient

OVERRIDES = (*OPTIONS, "schedule", "clip_norm", "checkpoint", "comm")  # what `load` may change


class Trainer:
    """Trains a net, and keeps all that is needed to stop and carry on.

    Each layer gets its own clone of `solver`, or of the last entry of `per_layer` that matches it.
    With no `solver` it chooses them itself, and the schedule unless one is given; `report()` shows the choices.
    `schedule` may map selectors to schedules. `average` is the decay of a running average of the weights.
    `clip_norm` bounds the norm of all gradients, or maps selectors to bounds on theirs. If the `checkpoint`
    file exists, the trainer and the net carry on from it. Most options are attributes, to be set at any time.
    With `comm`, an mpi4py communicator, its ranks share each batch; docs/scaling.md has the rules.
    """

    batch_size = Option[int]()
    accumulate = Option[int]()
    loss_scale = Option[float | None]()
    on_nonfinite = Option[OnNonFinite]()
    checkpoint_every = Option[int | None]()
    seed = Option[int]()
    lr_scale = Option[float]()

    @with_advice
    def __init__(
        self,
        net: Net,
        solver: Solver | None = None,
        *,
        per_layer: Mapping[Any, Solver] | None = None,
        batch_size: int = 128,
        schedule: AnySchedule = None,
        average: float | None = None,
        accumulate: int = 1,
        clip_norm: ClipNorm = None,
        loss_scale: float | None = None,
        on_nonfinite: OnNonFinite = "raise",
        checkpoint: AnyPath | None = None,
        checkpoint_every: int | None = None,
        seed: int = 0,
        comm: Any = None,
    ) -> None:
        self._start(checked("net", Net, net), joined(comm))
        run, processes = self._run_state, self._engine.processes
        self.batch_size, self.accumulate, self.seed = batch_size, accumulate, seed
        self.loss_scale = loss_scale
        self.on_nonfinite, self.checkpoint_every, self.lr_scale = on_nonfinite, checkpoint_every, 1.0
        if solver is None:
            run.scheduler.choose(run.choice.schedule(), 0)
        if solver is not None or schedule is not None:
            self.schedule = schedule
        self.clip_norm, run.options.average = clip_norm, average
        if checkpoint_every and checkpoint is None:
            raise ValueError("checkpoint_every needs a file to save to; give checkpoint= too")
        if solver is None:
            run.solvers.leave_to_choice()
        else:
            run.solvers.assign(None, solver)
        for selector, own in checked("per_layer", Mapping | None, per_layer or {}).items():
            run.solvers.assign(selector, own)
        method_for(run, processes).check(run.solvers.trainees())
        self._stages = Stages(self._engine, checkpoint)
        self._stages.start()
        if ignored := next((x for x in ("forward", "__call__") if overrides(type(net), x)), None):
            processes.warn(
                f"a Trainer runs a net's layers, never {type(net).__name__}.{ignored}; make that a layer"
            )

    @cached_property
    def _run_options(self) -> Options:
        """The options, which are made on first use, since a subclass may set one before it calls `__init__`."""
        return Options()

    @property
    def _run_state(self) -> Run:
        """The run, once all its updates are counted. That takes time, so what a loop reads uses `_engine.run`."""
        self._engine.run.settle()
        return self._engine.run

    def _start(self, net: Net, processes: SingleProcess) -> None:
        """Make the parts of a trainer that has no solvers and no checkpoint yet."""
        processes.place(model := model_of(net))
        if processes.size > 1 and (name := model.comparing_loss):
            processes.warn(
                f"{name} compares a batch's samples, but each rank sees only its own run of rows; "
                "keep those that belong together side by side, or train without comm"
            )
        self._net, self._forms, self._copies = net, Forms(model), Copies()
        self._engine = Engine(Run(model, self._run_options), processes)
        self._stages, self._feeds = Stages(self._engine), Feeds(self._run_state, processes)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Trainer and not (name.startswith("_") or hasattr(Trainer, name)):
            raise UnknownOptionError(f"a Trainer has no option {name!r}; {nearest(name, OVERRIDES)}")
        if name == "average" and (type(self) is Trainer or self._run_options.average is not None):
            return setattr(self._run_options, name, value)  # else it is a subclass's own attribute
        if type(self) is Trainer and isinstance(vars(Trainer).get(name), ReadOnly):
            raise UnknownOptionError(f"a Trainer's {name} can only be read")
        if isinstance(vars(Trainer).get(name), Option) and not hasattr(getattr(type(self), name), "__set__"):
            setattr(self._run_options, name, value)  # a subclass's class attribute hides the `Option`
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<Trainer at step {self.steps}, epoch {self.epochs}, of {self._net!r}>"

    # Where it stands

    @property
    def net(self) -> Net:
        return self._net

    @property
    def steps(self) -> int:
        """The updates taken, in all."""
        self._stages.note_look()
        return self._engine.run.steps

    @property
    def epochs(self) -> int:
        """The epochs finished, in all."""
        self._stages.note_look()
        return self._engine.run.progress.epochs

    @property
    def skipped(self) -> int:
        """The updates lost to non-finite values."""
        return self._run_state.progress.skipped

    @ReadOnly
    def loss(self) -> float:
        """The latest batch's loss: NaN before the first, and if it was skipped."""
        return self._engine.run.latest_loss

    @ReadOnly
    def lr_factor(self) -> float:
        """The factor on the rates at the next update: the schedule's, or the highest of several, times `lr_scale`."""
        run = self._engine.run
        return run.scheduler.factor_at(run.steps - run.progress.stage_steps) * self.lr_scale

    @ReadOnly
    def finished(self) -> bool:
        """Whether the schedule has run out: a `Plateau` has reached its floor, or another its length."""
        self._stages.end_edits()
        self._stages.note_look()
        return self._engine.run.has_finished  # no tab runs past a schedule's end

    @ReadOnly
    def average(self) -> float | None:
        """The decay of the weights' running average, if one is kept. It may be set at any time."""
        return self._run_options.average

    @ReadOnly
    def averaged(self) -> Net:
        """A new net with the running average of the weights, and of batch norm's statistics.

        It runs up to the latest step, even if `restore_best` has taken the net back to an earlier one.
        """
        return averaging.averaged(self._net, self._run_state)

    def averaged_on(self, x: Any) -> Net:
        """Like `averaged`, but batch norm's statistics are measured anew on x, such as some of the training inputs."""
        return averaging.averaged_on(self._net, self._run_state, x)

    @property
    def history(self) -> dict[str, list[float]]:
        """{name: its value at the end of each epoch}"""
        return self._run_state.history.columns

    @property
    def checkpoint(self) -> Path | None:
        return self._run_state.checkpoint

    # Its settings

    @property
    def solvers(self) -> Mapping[str, Solver]:
        """{path: that layer's own solver}, which may be edited at any time."""
        return Solvers(self._run_state.solvers)

    def set_solver(self, selector: Selector, solver: Solver, keep_state: bool = False) -> list[str]:
        """Give each selected layer a clone of this solver; returns their paths.

        `keep_state` carries the buffers over, and is refused unless they mean the same to both.
        """
        with self._run_state.operation():
            paths = self._run_state.solvers.assign(selector, solver, keep_state)
            self._run_state.snapshots.clear()
        return paths

    @property
    def schedule(self) -> AnySchedule:
        """A dict is a copy, so assign it back after changing an entry."""
        return self._copies.give("schedule", self._run_state.scheduler.given)

    @schedule.setter
    def schedule(self, schedule: AnySchedule) -> None:
        self._run_state.scheduler.set(schedule)
        self._copies.forget("schedule")

    @property
    def clip_norm(self) -> ClipNorm:
        """A dict is a copy, so assign it back after changing an entry."""
        return self._copies.give("clip_norm", self._run_state.clipping.bounds)

    @clip_norm.setter
    def clip_norm(self, bounds: ClipNorm) -> None:
        self._run_state.clipping.set(bounds, self._run_state.model.layers)
        self._copies.forget("clip_norm")

    # Training

    def stage(self, name: str) -> bool:
        """Enter a stage of the script, as in `if trainer.stage("fine-tune"):`. False if the run is past it.

        Entering a new one saves. Within it, a fit's `epochs` and `steps`, the schedule and the callbacks' best
        scores count from its start. If the run has resumed inside it, the edits before its first `fit` or
        `step` are not made twice.
        """
        return self._stages.enter_stage(checked("name", str, name))

    def step(self, x: Any, y: Any = None, sample_weight: Any = None, *, output_grad: Any = None) -> float:
        """Train on one batch, and return its loss: NaN if it was skipped. Every `accumulate` batches make an update.

        With `output_grad`, your own gradient of the outputs, there is no loss, and NaN is returned. Its dropout is
        that of the latest `net(x, training=True)` on this x, and such batches' gradients add up within an update.
        """
        source = self._forms.source(x, y, sample_weight) if output_grad is None else None
        if source and self._engine.run.tab and (loss := self._engine.update_on_tab(source)) is not None:
            return loss
        with self._stages.training():
            samples = None
            if output_grad is not None:
                source, samples = with_own_gradient(self._run_state, x, y, sample_weight, output_grad)
            elif not (source and self._forms.is_current):
                source = Source.of((samples := self._forms.read(x, y, sample_weight)).columns)
            self._copies.warn_of_edits()
            return take_step(self._engine, self._stages, source, samples)

    @with_advice
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        validation: Sequence[Any] | None = None,
        sample_weight: Any = None,
        metrics: Mapping[str, Metric] | Sequence[Metric] | None = None,
        shuffle: bool = True,
        progress: bool = True,
        callbacks: Sequence[Callable[[Trainer], object]] = (),
        augment: Callable[..., Any] | Literal[False] | None = None,
        hogwild: int | None = None,
        per_class: int | None = None,
    ) -> dict[str, list[float]]:
        """Train until this trainer, or its `stage`, has done so many epochs or steps *in all*. Returns the history.

        Without y, x is an iterable of batches. Each of `metrics` is metric(y, net.predict(x)) after each epoch,
        on the validation data if there is any; one whose second argument is named like `y_score` or `y_proba`
        is given probabilities. augment(x, y, rng) returns a batch's new x, or (x, y), and may change their size.
        With `per_class`, each batch holds so many samples of each of its classes, as `MetricLoss` needs.
        With `hogwild`, so many threads update the parameters without locks, and results do not repeat.
        """
        run, processes = self._run_state, self._engine.processes
        data = x, y, sample_weight
        request = Request(
            data, epochs, steps, validation, metrics, shuffle, progress, augment, hogwild, per_class
        )
        if overrides(type(self), "step") and not overrides(type(self), "fit"):
            processes.warn(
                f"fit never calls {type(self).__name__}.step; call it in a loop, or use a Callback"
            )
        self._copies.warn_of_edits()
        if self._stages.passes_over(*request.target):
            return run.history.copied()
        with self._stages.training():
            if self._stages.repeats.enter(*request.target):
                hooks = Callbacks(callbacks, self, run, processes)
                Fit(request, hooks, self._net, self._engine, self._stages, self._feeds).train()
            else:
                reason = run.progress.reached(*request.target) or "it has already stopped early"
                processes.warn(f"fit took no step: {reason}")
        return run.history.copied()

    def stop(self) -> None:
        """From a callback or another thread: end the fit under way, at the step that it has reached."""
        self._engine.run.stop()

    def end_epoch(self) -> None:
        """Count a part-done epoch as finished, so that the next fit may have other data."""
        if self._run_state.progress.position:
            self._run_state.end_epoch({})

    # Tuning

    def report(self) -> Report:
        """Each layer's rates, norms, update ratio, dead units and solver memory at the latest update. Print it.

        `report()[path]` is a dict. Its "lr" includes the schedule and the multipliers, "grad_norm" is taken before
        clipping, and "update_ratio" is the norm of the weight's change over that of the weight before it.
        """
        return report(self._run_state, self._engine.planner.parameters)

    def plot(self, path: AnyPath | None = None) -> Any:
        """Draw the loss, the rate and each layer's update ratio through the run.

        Returns the matplotlib figure, and saves it if given a path, in the format that its suffix names.
        """
        return plots.plot(self._run_state, Trainer.report(self), path)

    def find_lr(
        self,
        x: Any,
        y: Any = None,
        *,
        low: float = 1e-6,
        high: float = 10.0,
        steps: int = 200,
        sample_weight: Any = None,
        augment: Any = None,
    ) -> RangeTest:
        """Suggest a rate, from one trial in which it climbs from `low` to `high`. The trainer is left as it was.

        The rate is the solver's `lr`, before multipliers and without the schedule. Among mixed solvers it is the
        one that most layers have, and the others keep their proportions to it.
        """
        trials = partial(self._trials, (x, y, sample_weight), augment, steps)
        return range_test.find_lr(self._run_state, trials, low, high, steps)

    def tune_multipliers(
        self,
        x: Any,
        y: Any = None,
        *,
        steps: int = 800,
        validation: Sequence[Any] | None = None,
        sample_weight: Any = None,
        augment: Any = None,
        apply: bool = False,
        progress: bool = True,
    ) -> Tuning:
        """Propose `lr_mult` and `bias_lr_mult` for each layer being trained. Only `apply` changes anything.

        It takes 6 to 20 trials of `steps` steps, so make that near the length of the run to come.
        All start from where the trainer stands, and are judged by the
        loss on `validation`, or else on a fifth of the data, which they then do not train on.
        """
        steps, apply = checked("steps", TrialSteps, steps), checked("apply", bool, apply)
        trials = self._trials((x, y, sample_weight), augment, steps, validation is None)
        tuning = multipliers.tune_multipliers(self._net, self._run_state, trials, steps, validation, progress)
        if apply:
            tuning.apply()
        return tuning

    def _trials(self, data: Sequence[Any], augment: Any, steps: int, holds_out: bool = False) -> Trials:
        self._stages.script.has_made_trials = True
        return Trials(self._net, self._run_state, data, augment, steps, holds_out)

    # Files and copies

    def save(self, path: AnyPath) -> None:
        """Write everything that `Trainer.load` needs to carry on."""
        self._stages.save_as(path)

    @classmethod
    def load(cls, path: AnyPath, device: str = "auto", **overrides: Any) -> Self:
        """The trainer in a checkpoint, with any of its options changed."""
        backend_for(device)
        for name in overrides:
            if name not in OVERRIDES:
                raise UnknownOptionError(f"load cannot change {name!r}; {nearest(name, OVERRIDES)}")
        processes = joined(overrides.pop("comm", None))
        # This also waits until rank 0 has saved.
        processes.require_same(lambda: {"the set of options changed": sorted(overrides)})
        with storage.read(path) as file, as_file_errors(path):
            net, record = records.halves(file.settings, file.arrays)
            trainer = cls._restored(restored(*net, device), record, processes)
            checkpoint = overrides.pop("checkpoint", path if record.settings["has_checkpoint"] else None)
        scheduler = trainer._run_state.scheduler
        if (function := scheduler.function_name) and "schedule" not in overrides:
            raise ValueError(
                f"{path} was trained with the function {function!r}, which cannot be saved; "
                f"pass schedule={scheduler.as_argument}"
            )
        trainer._stages = Stages(trainer._engine, checkpoint, loaded_from=path)
        if function:
            scheduler.amend(overrides.pop("schedule"))
        for name, value in overrides.items():
            setattr(trainer._run_options if name == "average" else trainer, name, value)
        if overrides.get("checkpoint_every") and checkpoint is None:
            processes.warn(
                f"checkpoint_every does nothing, as {path} had no checkpoint; give checkpoint= too"
            )
        processes.require_same(lambda: outline.state_of(trainer._run_state))
        return trainer

    @classmethod
    def _restored(cls, net: Net, record: Record, processes: SingleProcess) -> Self:
        trainer = cls.__new__(cls)
        trainer._start(net, processes)
        records.restore(trainer._engine, record)
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle is an independent trainer and net in the same state, which save nowhere."""
        with self._run_state.operation():
            record = records.described(self._engine).copied()
        scheduler = self._run_state.scheduler
        functions = {k: x.schedule for k, x in enumerate(scheduler.all) if x.function_name}
        classes = classes_to_pickle(self._run_state.configured)
        return rebuilt, (type(self), *record, self._net, classes, storage.FORMAT_VERSION), functions or None

    def __setstate__(self, functions: Mapping[Any, Any]) -> None:
        """Put back the schedules that are functions. Each key is an index, or "_schedule" in a pickle from 0.1.0."""
        for key, function in functions.items():
            self._run_state.scheduler.all[0 if key == "_schedule" else key].schedule = function

    def __copy__(self) -> Self:
        _, (cls, settings, arrays, net, *rest), functions = self.__reduce__()
        twin: Any = rebuilt(cls, settings, arrays, copy.copy(net), *rest)
        if functions:
            twin.__setstate__(functions)
        return twin


def run_of(trainer: Trainer) -> Run:
    """The rest of nettk works on a trainer's run, which users never see."""
    return trainer._run_state


def rebuilt(
    cls: type[Trainer],
    settings: dict[str, Any],
    arrays: dict[str, Any],
    net: Net,
    classes: Sequence[type] = (),
    version: int = 1,
) -> Trainer:
    """The trainer in a pickle, whose settings and arrays are those of a file of that format."""
    storage.migrate(version, settings, arrays)
    # The net may have been pickled some steps later.
    model_of(net).write(Record(settings, arrays).folder("layers/"))
    with preferring(classes):
        return cls._restored(net, records.halves(settings, arrays)[1], SingleProcess())
