"""The Python side of Tidepool's worker processes. The binary embeds it."""
