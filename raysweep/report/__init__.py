"""Statistics, DataFrames and the HTML report. Imports neither Ray nor torch."""
