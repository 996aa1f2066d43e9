"""The regression gate. docs/ci.md has its rules."""
