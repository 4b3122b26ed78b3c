"""Three predators chase one prey. tag.toml trains a policy for each side."""

from mpe2 import simple_tag_v4

import millpond

millpond.register_env("Tag")(simple_tag_v4.parallel_env)
