"""Private. Warnings about records that load, and the report that gathers every finding."""
