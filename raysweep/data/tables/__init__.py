"""Tabular datasets from CSV files, Excel workbooks, Parquet files and DataFrames."""
