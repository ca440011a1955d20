"""Private. Bytes to records and back: JSON, Arrow, Parquet, files, schemas and other tools' formats."""
