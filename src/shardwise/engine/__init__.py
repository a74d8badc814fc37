"""Requests, scheduling, the paged cache and sampling."""
