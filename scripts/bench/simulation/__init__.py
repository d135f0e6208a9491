"""Simulated searches on recorded learning curves, for scripts/bench/replay.py."""
