"""Amaxes across ranks and across steps."""
