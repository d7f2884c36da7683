"""Two towers, for users and for items, whose vectors' product says how well they go together."""

import numpy as np

import nettk as nt

USERS, ITEMS, SIZE = 500, 300, 8


class Dot(nt.Layer):
    def function(self, x):
        users, items = x
        return (users * items).sum(1, keepdims=True)


# Made-up tastes. Each item has four known traits and two hidden ones. Put your own ratings here.
rng = np.random.default_rng(0)
tastes, traits = rng.normal(size=(USERS, 6)), rng.normal(size=(ITEMS, 6))
user, item = np.divmod(rng.choice(USERS * ITEMS, 30_000, replace=False), ITEMS)
liked = (tastes[user] * traits[item]).sum(1) + rng.logistic(scale=0.3, size=len(user)) > 0


def pairs(rows):
    return {"user": user[rows], "item": item[rows], "traits": traits[item[rows], :4]}, liked[rows]


both = nt.Concat([[nt.From("item"), nt.Embedding(ITEMS, SIZE)], [nt.From("traits")]])
net = nt.Net(
    [
        nt.Sequential([nt.From("user"), nt.Embedding(USERS, SIZE)], name="users"),
        nt.Sequential([both, nt.Dense(SIZE)], name="items"),
        nt.From("users", "items"),
        Dot(),
    ],
    input_shape={"user": (), "item": (), "traits": 4},
    loss=nt.BinaryCrossEntropy(),
)
nt.Trainer(net).fit(*pairs(slice(27_000)), epochs=20)
print(f"held-out accuracy: {net.evaluate(*pairs(slice(27_000, None)))['accuracy']:.1%}")

# Each tower is a net of its own, so the whole catalogue is run once, and then searched for any user.
catalogue = net.part("items", "items")({"item": np.arange(ITEMS), "traits": traits[:, :4]})
(first_user,) = net.part("users", "users")({"user": [0]})
print("user 0 should like items", *np.argsort(-catalogue @ first_user)[:5])
