"""Games of several agents: who plays each one, and the steps that learners get from them.

A *seat* is an agent's place in a game, and a *lane* is one seat of one game of the vector. A
*player* chooses the actions of some lanes. `Seating` gives each seat a player's name, a `Lineup`
has the players of one game, and a `Match` lets them move. `GameRollout` makes the lineups of
training, and `Company` those of an evaluation.
"""
