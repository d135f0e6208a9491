"""The implementations that scripts/bench/sweep.py and train.py compare raysweep with."""
