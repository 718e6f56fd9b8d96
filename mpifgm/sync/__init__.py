"""What is sent in a round, and how it is merged. A protocol decides only when.

`base.py` has a site's contract. `dense.py` and `sparse.py` each hold both halves of one algorithm.
`replica.py` puts a site's halves together, and `averager.py` the coordinator's.
"""
