"""The rules by which `Trainer(net)` chooses. They keep no state. docs/rules.md has them all in words.

`traits`, `ends`, `reach`, `balance` and `novelty` measure the net and its data, and a `Situation` holds what they find.
`current.Rules` turns that into solvers and a schedule, by way of `decay`, `fine_tuning`, `sizing` and `whitening`.
"""
