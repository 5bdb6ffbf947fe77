"""Imported by a job under test. SIGTERM arrives while the launcher writes that it waits for the first node."""

import logging
import signal


class _Stream:
    def write(self, text):
        if text.startswith("Waiting up to"):
            signal.raise_signal(signal.SIGTERM)


logging.getLogger("stagewise").addHandler(logging.StreamHandler(_Stream()))
