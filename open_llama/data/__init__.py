"""From files to global batches.

records ─► Document ─► stream ───────┐
               └─────► token store ──┴─► packer ─► rows ─► global batches
"""
