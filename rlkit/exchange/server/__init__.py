"""Private. The HTTP server behind `rlkit serve`. Importing any module here needs the `serve` extra."""
