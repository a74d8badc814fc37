def on_xla(tp, **buckets):
    """Options with one bucket of each kind, so that a tiny model compiles two programs and its samplers."""
    buckets = {"context": [64], "prompt": [16], "batch": [8]} | buckets
    return {"devices": "xla", "tp": tp, "buckets": buckets, "kv_cache_tokens": 256}
