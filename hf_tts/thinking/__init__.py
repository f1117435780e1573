"""Thinking formats, the completion parser, the budget rule, and the plug-ins for transformers' generation loop."""
