"""The published history: an overview, asv's own pages below it, and a chart. docs/site.md describes them."""
