"""The code of the daemon's child processes: the forker, workers, compilers and the deriver."""
