"""What a learner tells of its progress."""
