"""Readers of event tables: Parquet, delimited text, AnnData and DataFrames."""
