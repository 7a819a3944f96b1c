"""SGLang's transfer back end. pdxfer_sglang.py loads it, and hooks.py is the place to start."""
