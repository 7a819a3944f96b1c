"""Thin adapters to engines. Each imports its engine, so import only the one that you use.

Only what an adapter lists in `__all__` is public.
"""
