"""SGLang's transfer back end. pdxfer_sglang.py loads it, and hooks.py is the place to start.

Three words are SGLang's, or stand for its ideas. A room is the number that a router gives a request
on both servers. A replica is one data-parallel rank, with all its TP and PP ranks. A page is what
pdxfer elsewhere calls a block.
"""
