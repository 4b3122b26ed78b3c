"""Games of several agents: who plays each one, and the steps that learners get from them."""
