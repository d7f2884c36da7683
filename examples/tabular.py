"""A table with categories and gaps: first a cross-validated search in scikit-learn, and then a net of one's own."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import nettk as nt
from nettk.estimators import Regressor

x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
x["age"] = pd.cut(x["age"], [0, 35, 50, 65, 120], labels=["young", "middle", "older", "old"])
x["bp"] = x["bp"].mask(np.random.default_rng(0).random(len(x)) < 0.1)  # as if a tenth had not been measured
x, x_test, y, y_test = train_test_split(x, y, random_state=1)

columns = make_column_transformer((OneHotEncoder(), ["age"]), remainder=SimpleImputer(add_indicator=True))
choices = [[nt.Dense(width), nt.SiLU(), nt.Dropout(rate)] for width in (16, 64) for rate in (0, 0.5)]
search = GridSearchCV(make_pipeline(columns, Regressor()), {"regressor__layers": choices}).fit(x, y)
print(f"{search.best_params_['regressor__layers']}\nheld-out R²: {search.score(x_test, y_test):.2f}")

# A net can also learn a vector for each category, which suits columns that have many.
imputer = SimpleImputer(add_indicator=True).fit(x.drop(columns="age"))


def inputs(frame):
    return {"numbers": imputer.transform(frame.drop(columns="age")), "age": frame["age"].cat.codes}


numbers = inputs(x)["numbers"]
net = nt.Net(
    [
        nt.Concat(
            [
                [nt.From("numbers"), nt.Normalize(numbers.mean(0), numbers.std(0))],  # saved with the net
                [nt.From("age"), nt.Embedding(len(x["age"].cat.categories), 2)],
            ]
        ),
        *(nt.Dense(16), nt.SiLU(), nt.Dropout(0.5), nt.Dense(1)),
    ],
    input_shape={"numbers": numbers.shape[1], "age": ()},
    loss=nt.Huber(),
)
nt.Trainer(net, batch_size=32).fit(inputs(x), y / 100, epochs=20, progress=False)  # targets are best near 1
print(f"with an embedding: {r2_score(y_test, 100 * net.predict(inputs(x_test))):.2f}")
