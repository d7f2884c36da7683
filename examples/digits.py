"""Learn scikit-learn's digits with two kinds of solver, save the run half-way, and carry on from the file."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nettk as nt
import solvers


def main(state_dtype=None, seed=0):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x.reshape(-1, 1, 8, 8) / 16, y, test_size=0.25, random_state=0)

    features = [
        *(nt.Conv(32, 3, padding=1), nt.BatchNorm(), nt.ReLU()),
        *(nt.Conv(32, 3, padding=1), nt.BatchNorm(), nt.ReLU(), nt.MaxPool(2)),
    ]
    head = nt.Dense(10, name="head", lr_mult=0.5, bias_lr_mult=2)
    layers = [nt.Sequential(features, name="features"), nt.Flatten(), nt.Dropout(0.2), head]
    net = nt.Net(layers, input_shape=(1, 8, 8), loss=nt.SoftmaxCrossEntropy(), seed=seed)
    print(net.summary())

    trainer = nt.Trainer(
        net,
        solvers.AdamW(lr=3e-3, state_dtype=state_dtype),
        per_layer={"head": solvers.SGD(lr=0.02, momentum=0.9, state_dtype=state_dtype)},
        batch_size=45,
        schedule=nt.schedules.Cosine(steps=600, warmup=30),
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer.fit(x, y, epochs=10, validation=(x_test, y_test))
        trainer.save(Path(folder, "run.h5"))

        # The file has the net, both solvers' state and the schedule.
        trainer = nt.Trainer.load(Path(folder, "run.h5"))
        print(f"\nloaded the run at epoch {trainer.epochs}, and carrying on", flush=True)
        trainer.fit(x, y, epochs=20, validation=(x_test, y_test))
        print(trainer.report())

        trainer.net.save(Path(folder, "model.h5"))
        accuracy = (nt.load(Path(folder, "model.h5")).predict(x_test) == y_test).mean()
    print(f"\nheld-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
