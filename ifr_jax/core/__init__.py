"""Supports, queries, readouts, the method interface and what methods share. It knows no method and no backbone."""
