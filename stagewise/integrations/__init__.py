"""Plug-ins for other trainers. Each needs its trainer installed, so none is imported here."""
