"""The trace folder on disk: a journal that is rolled into Parquet."""
