"""The `Vector` interface, and the runners that make a vector out of single environments.

A vector steps several copies of an environment together, and each copy is a lane. A runner decides
where single environments are stepped: in the caller's thread, in threads, or in processes.

Nothing here imports torch, so that worker processes start quickly.
"""
