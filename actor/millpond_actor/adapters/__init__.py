"""One file for each kind of simulator, which makes it a `Vector`, or a `Lane` of one."""
