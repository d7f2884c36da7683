"""The estimators with no arguments beside scikit-learn's MLPs, each after a StandardScaler, on real tables.

python benchmarks/estimators.py
"""

import warnings

import numpy as np
import statsmodels.api as sm
from sklearn import datasets
from sklearn.model_selection import KFold, cross_validate
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import header, restart_fairly, row

from nettk.estimators import Classifier, Regressor


def table(name, target, *left_out):
    frame = getattr(sm.datasets, name).load_pandas().data.dropna()
    return frame.drop(columns=[target, *left_out]).to_numpy(float), frame[target].to_numpy()


def tasks():
    """Each one's name, whether it has classes, and its x and y."""
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
        yield name, name != "diabetes", *getattr(datasets, f"load_{name}")(return_X_y=True)
    yield "anes96", True, *table("anes96", "vote")
    yield "modechoice", True, *table("modechoice", "choice", "individual")
    x, affairs = table("fair", "affairs")
    yield "fair", True, x, affairs > 0
    yield "star98", False, *table("star98", "NABOVE")
    yield "engel", False, *table("engel", "foodexp")
    yield "randhie", False, *table("randhie", "mdvis")


def measured(estimator, x, y):
    folds = KFold(5, shuffle=True, random_state=0)
    found = cross_validate(make_pipeline(StandardScaler(), estimator), x, y, cv=folds)
    return found["test_score"].mean(), np.median(found["fit_time"])


def main():
    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    header("data", "rows", "score", "MLP's score", "ms a fit", "share of MLP's time")
    for name, has_classes, x, y in tasks():
        ours, theirs = (Classifier, MLPClassifier) if has_classes else (Regressor, MLPRegressor)
        measured(ours(), x, y)  # which compiles its kernels
        (score, time), (peer, peer_time) = measured(ours(), x, y), measured(theirs(random_state=0), x, y)
        row(name, len(y), f"{score:.3f}", f"{peer:.3f}", f"{1000 * time:.0f}", f"{time / peer_time:.2f}")


if __name__ == "__main__":
    restart_fairly()
    main()
