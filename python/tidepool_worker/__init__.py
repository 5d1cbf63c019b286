"""Runs users' Python for Tidepool: in the worker processes that the binary sends it to, and in `tidepool.train`."""
