"""What a user's own classes say is used and kept, or refused."""

import copy
import gc
import pickle
import weakref

import cloudpickle
import joblib
import numpy as np
import pytest
from support import snapshot

import nettk as nt
import solvers

X = np.random.default_rng(0).normal(size=(13, 4)).astype(np.float32)


def scaling(factor):
    """A new class of the same name each time, which no plain pickle can name."""

    class Times(nt.Layer):
        def forward(self, x):
            return x * factor, lambda dy: dy * factor

    return Times


class Scaled(nt.Loss):
    beta = 1.0

    def forward(self, outputs, targets):
        return self.beta * ((outputs - targets) ** 2).sum(1), 2 * self.beta * (outputs - targets)


def test_a_forward_takes_the_place_of_a_built_in_loss():
    class Doubled(nt.MeanSquaredError):
        def forward(self, outputs, targets):
            return 2 * ((outputs - targets) ** 2).mean(1), 4 * (outputs - targets)

    net = nt.Net([nt.Dense(1, bias=False, init="ones")], 1, Doubled())
    assert net.evaluate([[3.0]], [0.0])["loss"] == net.compute_gradients([[3.0]], [0.0]) == 18
    assert net.params["dense1.weight"].grad == 36


def test_such_a_classifier_keeps_its_labels_and_accuracy():
    class Negated(nt.SoftmaxCrossEntropy):
        def forward(self, outputs, labels):
            return -outputs[np.arange(len(labels)), labels], -np.eye(2)[labels]

    assert nt.Net([], 2, Negated()).evaluate([[1, 3], [1, 5]], ["a", "b"]) == {"loss": -3, "accuracy": 0.5}


@pytest.mark.parametrize("base", [nt.Flatten, nt.BatchNorm, nt.ReLU])
def test_a_forward_on_a_built_in_layer_is_refused(base):
    cls = type("Mine", (base,), {"forward": lambda self, x: (x, lambda dy: dy)})
    with pytest.raises(TypeError, match=f"Mine.forward would never be called, since {base.__name__}"):
        cls()


class Sine(nt.Activation):
    def function(self, x):
        return np.sin(x)

    def derivative(self, x, y):
        return np.cos(x)


@pytest.mark.parametrize("base", [nt.ReLU, nt.Tanh, Sine])
def test_a_function_on_another_activation_does_not_inherit_its_slope(base):
    class Stretched(base):
        def function(self, x):
            return 1.7 * super().function(x / 3)

    assert nt.check_layer(Stretched(), 8)


def test_a_built_in_class_is_not_told_to_define_forward():
    for call in (lambda: nt.Huber().forward(X, X), lambda: nt.Dense(2).forward(X)):
        with pytest.raises(TypeError, match="runs as compiled kernels"):
            call()


@pytest.mark.parametrize("beta", [0.25, np.float32(3), np.array([2.0])], ids=repr)
def test_an_attribute_goes_into_copies_and_files(beta, tmp_path):
    net = nt.Net([nt.Dense(4)], 4, Scaled())
    plain, net.loss.beta = net.evaluate(X, X)["loss"], beta
    net.save(tmp_path / "net.h5")
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)), nt.load(tmp_path / "net.h5")):
        assert twin.evaluate(X, X)["loss"] == pytest.approx(plain * float(np.sum(beta)))
    assert net.loss.clone().beta == beta
    with pytest.warns(UserWarning, match="Scaled.beta is no number"):
        net.loss.beta = abs


def test_shallow_copies_of_a_new_layer_get_weights_of_their_own():
    dense = nt.Dense(4)
    net, expected = nt.Net([copy.copy(dense), copy.copy(dense)], 4), nt.Net([nt.Dense(4), nt.Dense(4)], 4)
    np.testing.assert_array_equal(net(X), expected(X))


def test_an_edit_of_a_shallow_copy_leaves_the_original_alone():
    class Times(nt.Loss):
        factor: float = 1.0

        def function(self, outputs):
            return self.factor * outputs.sum(1)

    net = nt.Net([], 4, Times())
    before = net.evaluate(X)
    copy.copy(net.loss).factor = 5
    assert net.evaluate(X) == before


def test_the_multipliers_of_a_shallow_copy_do_not_reach_the_originals_net():
    edited, plain = (nt.Net([nt.Dense(4)], 4, nt.Huber()) for _ in range(2))
    (twin := copy.copy(edited["dense1"])).lr_mult = 0
    for net in edited, plain:
        nt.Trainer(net, solvers.SGD(0.1)).step(X, X)
    np.testing.assert_equal(edited.state_dict(), plain.state_dict())
    assert twin.params["weight"].lr_mult == 0


def test_an_attribute_of_a_container_goes_into_its_clone():
    class Block(nt.Residual):
        pass

    (block := Block([nt.Dense(4)])).depth = 3
    assert block.clone().depth == 3


def test_an_attribute_that_a_callback_anneals_resumes(tmp_path):
    def script(checkpoint, epochs, first=1.0):
        (loss := Scaled()).beta = first
        trainer = nt.Trainer(nt.Net([nt.Dense(4)], 4, loss), solvers.SGD(), checkpoint=checkpoint)
        trainer.fit(X, X, epochs=epochs, callbacks=[lambda _: setattr(loss, "beta", loss.beta / 2)])
        return snapshot(trainer)

    script(tmp_path / "run.h5", 2)
    assert script(tmp_path / "run.h5", 4) == script(None, 4)
    with pytest.raises(ValueError, match="beta was 1.0 and is now 2.0"):
        script(tmp_path / "run.h5", 4, first=2.0)


def test_what_a_layer_caches_for_itself_is_not_saved():
    class Caching(nt.Layer):
        is_ready = False

        def forward(self, x):
            if not self.is_ready:
                self.is_ready, self.function_table = True, {"f": np.tanh}
            return self.function_table["f"](x), lambda dy: dy

    net = nt.Net([Caching()], 4)
    np.testing.assert_array_equal(net(X), copy.deepcopy(net)(X))


def test_copies_keep_their_own_classes_among_others_of_that_name():
    nets = [nt.Net([scaling(factor)()], 4) for factor in (2, 3)]
    for factor, net in zip((2, 3), nets, strict=True):
        for twin in (copy.deepcopy(net), cloudpickle.loads(cloudpickle.dumps(net))):
            np.testing.assert_array_equal(twin(X), factor * X)


def test_a_class_that_has_been_through_cloudpickle_still_loads(tmp_path):
    nt.Net([(cls := scaling(5))()], 4).save(tmp_path / "net.h5")
    cloudpickle.loads(cloudpickle.dumps(cls))
    np.testing.assert_array_equal(nt.load(tmp_path / "net.h5")(X), 5 * X)


def test_trainers_go_to_joblibs_workers_and_back():
    class Sign(solvers.Solver):
        def direction(self, w, g, state):
            return np.sign(g)

    def trained(trainer):
        trainer.fit(X, X, epochs=2, progress=False)
        return trainer

    trainers = [nt.Trainer(nt.Net([nt.Dense(4), scaling(k)()], 4, nt.Huber()), Sign()) for k in (1, -2, 3)]
    returned = joblib.Parallel(2)(map(joblib.delayed(trained), trainers))
    assert list(map(snapshot, returned)) == [snapshot(trained(trainer)) for trainer in trainers]


@pytest.mark.parametrize("count", [9, 11, 13])
def test_a_users_code_never_sees_padding(count):
    class Centre(nt.Layer):
        def forward(self, x):
            return x - x.mean(0), lambda dy: dy - dy.mean(0)

    class Spread(nt.Loss):
        def forward(self, z, y):
            return ((z - z.mean(0)) ** 2).sum(1), 2 * (z - z.mean(0))

    x = X[:count]
    assert nt.Net([], 4, Spread()).evaluate(x, x)["loss"] == pytest.approx(x.var(0).sum())
    np.testing.assert_allclose(nt.Net([Centre()], 4)(x), x - x.mean(0), atol=1e-6)


def test_memory_goes_with_the_last_reference(tmp_path):
    def used():
        layers = [nt.Dense(4), nt.BatchNorm(), nt.Residual([nt.Dense(4)]).clone(), scaling(2)()]
        trainer = nt.Trainer(nt.Net(layers, 4, Scaled()), solvers.Adam(), checkpoint=tmp_path / "run.h5")
        trainer.step(X, X)
        trainer.fit(X, X, epochs=2, validation=(X, X), callbacks=[nt.EarlyStopping()], progress=False)
        trainer.net.compute_gradients(X, trainer.net(X))
        trainer.report()
        (alone := solvers.Adam()).step({"w": solvers.Parameter(np.ones(3))})
        arrays = [alone.state["w"]["m"], trainer.solvers["dense1"].state["weight"]["m"]]
        for net in (trainer.net, copy.deepcopy(trainer).net, nt.load(tmp_path / "run.h5")):
            arrays += [net.params["dense1.weight"].value, net.params["dense1.weight"].grad]
        return list(map(weakref.ref, arrays))

    gc.disable()
    try:
        assert [array() for array in used()] == [None] * 8
    finally:
        gc.enable()


class Keyed(nt.Layer):
    table: dict

    def function(self, x):
        return x


@pytest.mark.parametrize("table", [{"class": 2.0, "other": 1.0}, {"array": 3}, {"slice": 0.5}], ids=str)
def test_a_dict_option_may_have_the_keys_that_files_use(table, tmp_path):
    nt.Net([Keyed(table)], 3).save(tmp_path / "net.h5")
    assert nt.load(tmp_path / "net.h5").layers[0].table == table


def test_a_dict_option_that_a_file_would_take_for_an_object_warns(tmp_path):
    with pytest.warns(UserWarning, match="cannot give back the key 'class' of Keyed's table"):
        nt.Net([Keyed({"class": "cat"})], 3).save(tmp_path / "net.h5")


def test_a_function_with_no_slope_keeps_its_activations_as_a_straight_through_estimate():
    class Rounding(nt.ReLU):
        def function(self, x):
            return np.ceil(np.maximum(x, 0))

    assert nt.Net([Rounding()], 2).backward([[-0.5, 0.5]], [[3, 3]]).tolist() == [[0, 3]]


def test_a_derivative_that_is_written_for_no_one_function_is_inherited():
    class PassedThrough(nt.Activation):
        def derivative(self, x, y):
            return 0 * x + 1

    class Pruning(PassedThrough):
        def function(self, x):
            return np.where(abs(x) < 1, 0, x)

    assert nt.Net([Pruning()], 2).backward([[0.5, 2]], [[3, 3]]).tolist() == [[3, 3]]


def test_a_softmax_inside_a_users_layer_takes_its_axis_from_its_build():
    class Tempered(nt.Layer):
        def build(self, shape):
            self._softmax = nt.Softmax()
            return self._softmax.build(shape)

        def function(self, x):
            return self._softmax.function(x / 2)

    x = np.random.default_rng(0).normal(size=(1, 3, 4, 4))
    np.testing.assert_allclose(nt.Net([Tempered()], (3, 4, 4))(x).sum(1), 1, rtol=1e-6)


def test_a_copy_lacks_what_a_layer_leaves_out_of_its_state():
    class Caching(nt.Dense):
        def __getstate__(self):
            return {name: x for name, x in super().__getstate__().items() if name != "_cache"}

    layer = Caching(2)
    layer._cache = []
    assert not hasattr(copy.copy(layer), "_cache")
