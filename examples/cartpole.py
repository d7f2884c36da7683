"""Balance gymnasium's CartPole by a policy gradient, with a loss of one's own and a loop of one's own."""

import gymnasium
import numpy as np

import nettk as nt
import solvers

BATCH, DISCOUNT = 1000, 0.99  # moves to an update; the worth of a reward that comes one move later


class PolicyGradient(nt.Loss):
    """A target is zero but for the action taken, where it says how much better than usual things then went."""

    def function(self, outputs, targets):
        return -(targets * nt.ops.log_softmax(outputs)).sum(1)


def episode(env, net, rng):
    """What the policy saw and did at each move of one game, and the discounted rewards from there on."""
    moves, (state, _), is_over = [], env.reset(seed=int(rng.integers(2**31))), False
    while not is_over:
        action = int(rng.random() < nt.ops.softmax(net(state[None]))[0, 1])
        following, reward, has_fallen, is_out_of_time, _ = env.step(action)
        moves.append([state, action, reward])
        state, is_over = following, has_fallen or is_out_of_time
    for move, later in zip(moves[-2::-1], moves[::-1], strict=False):
        move[2] += DISCOUNT * later[2]
    return moves


env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
net = nt.Net([nt.Dense(32), nt.Tanh(), nt.Dense(2)], input_shape=4, loss=PolicyGradient())
trainer = nt.Trainer(net, solvers.Adam(0.02))

for _ in range(50):
    moves = []
    while len(moves) < BATCH:
        moves += episode(env, net, rng)
    states, actions, returns = map(np.array, zip(*moves[:BATCH], strict=True))  # one size, so one plan
    advantages = (returns - returns.mean()) / returns.std()
    trainer.step(states, np.eye(2)[actions] * advantages[:, None])

print(f"moves a game, of at most 500: {np.mean([len(episode(env, net, rng)) for _ in range(20)]):.1f}")
