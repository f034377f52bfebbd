"""Reads a model's response into an answer that can be graded and compared across orders.

`kinds` has a class for each kind of answer, and `inference` chooses one from a model's first replies. The
other modules are the parsers that the kinds use. Reading takes time linear in the length of the response.
"""
