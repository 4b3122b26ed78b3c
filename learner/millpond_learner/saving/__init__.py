"""The files that a learner keeps of a run: checkpoints, policies and opponents."""
