"""The CPU targets. They run only when named: nothing falls back to them."""
