"""Labeled images from directories, zip archives, Parquet files and the Hugging Face Hub."""
