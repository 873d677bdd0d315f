"""Conventions that every kernel shares: statuses, precision, checks and block sizes."""
