"""ASHA, searchers and stage scheduling, as pure functions of trial records. Imports neither Ray nor torch."""
