"""A PettingZoo game, as a plugin. It needs the pettingzoo extra.

millpond train ppo --plugin examples/spread.py --env Spread --set tables.paths.gamma=0.9
"""

from mpe2 import simple_spread_v4

import millpond

millpond.register_env("Spread")(simple_spread_v4.parallel_env)
