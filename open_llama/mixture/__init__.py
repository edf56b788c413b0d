"""Shares and their schedule: pure functions over plain values."""
