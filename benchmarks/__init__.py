"""The asv suite. `warpmark` is the commit under test; this folder and `warpmark_bench` are the checkout's.

Raise a class's `version` when its values stop being comparable with the recorded ones, and only then.
"""
