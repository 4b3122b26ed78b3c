"""The parts that the built-in policies are made of, from encoders through MLPs to heads."""
