"""Reads logs of real requests, and finds the lists in a request so that they can be reordered.

Nothing here calls a model or imports a heavy library, because the proxy runs it on every request.
"""

from sio.logs.formats.chat import UnusableRequest
from sio.logs.formats.translation import to_chat_body
from sio.logs.lists.finding import choose_list, find_lists
from sio.logs.lists.request_list import LIST_NAMES, RequestList
from sio.logs.reading import LoggedRequest, SkippedRequest, read_log

__all__ = [
    "LIST_NAMES",
    "LoggedRequest",
    "RequestList",
    "SkippedRequest",
    "UnusableRequest",
    "choose_list",
    "find_lists",
    "read_log",
    "to_chat_body",
]
