"""Regression from a pandas frame. The scaling is a layer, so it is saved with the net and cannot be forgotten."""

from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score

import nettk as nt
import solvers

frame = load_diabetes(as_frame=True, scaled=False).frame.sample(frac=1, random_state=0)
x, y = frame.drop(columns="target"), frame["target"] / 100  # targets, too, are best near 1
train, test = slice(None, 340), slice(340, None)

layers = [
    nt.Normalize(x[train].mean(), x[train].std()),
    nt.Dense(32),
    nt.GELU(),
    nt.Dropout(0.2),
    nt.Dense(1),
]
net = nt.Net(layers, input_shape=len(x.columns), loss=nt.Huber())
trainer = nt.Trainer(
    net, solvers.AdamW(lr=3e-3, weight_decay=0.5), batch_size=32, schedule=nt.schedules.Cosine()
)
history = trainer.fit(x[train], y[train], epochs=60, validation=(x[test], y[test]), metrics={"r2": r2_score})

print(f"held-out R²: {history['val_r2'][-1]:.2f}")
